"""Run a result against the original: the inputs, the comparison and where they part."""
