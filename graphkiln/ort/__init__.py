"""Every call into ONNX Runtime that a compile makes."""
