"""Native layers in reduced precision. `c/reduced_words.h` explains their arithmetic.

A producer does not store words for its consumers: its blocks are narrower than a part, and a
residual stream must stay in float32 anyway. Channels are not balanced from samples either. With
short parts that gains little, and it fails on channels that the samples leave near zero.
"""
