"""Lower precision on request: which layers, by which scheme, within an error budget."""
