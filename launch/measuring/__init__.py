"""The clocks and the measurements behind `bench`."""
