"""The bundle format and `load_session`. Only numpy and onnxruntime may be imported here."""
