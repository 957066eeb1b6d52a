"""Groups of ranks, their collectives, and the transports that carry them."""
