"""Lower precision with ONNX Runtime's kernels, for a session that has none of ours."""
