"""Native layers in reduced precision. `c/reduced_words.h` explains their arithmetic."""
