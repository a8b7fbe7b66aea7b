"""Fusion groups: the operators that one kernel can compute together."""
