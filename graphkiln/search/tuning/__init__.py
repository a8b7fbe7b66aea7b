"""Choose among sessions by measurement."""
