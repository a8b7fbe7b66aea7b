"""The `graphkiln` command."""
