"""Model files to and from onnx-ir, and what is known about the operators and values in them."""
