"""Walking a node's GPU stack from PCI to the limiter, and saying what to do about each failure."""
