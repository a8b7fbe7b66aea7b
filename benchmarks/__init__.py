"""Measurements of graphkiln beside its peers. Run them with `make bench`."""
