"""The estimates of memory behind `plan`."""
