"""Cut a graph into parts."""
