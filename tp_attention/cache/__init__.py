"""Where K and V are kept: our store, and the use of everybody else's caches."""
