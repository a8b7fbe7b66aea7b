"""Sizes and lifetimes of tensors, their offsets in an arena, and recomputation."""
