"""Which device runs each node."""
