"""ONNX Runtime's telemetry, whose events describe the models that it opens."""

import os
import sys

_VARIABLE = "ORT_DISABLE_TELEMETRY"


def turn_off() -> None:
    """Turn it off in this process and its children, unless the user has set the variable to 0."""
    if os.environ.get(_VARIABLE, "").strip().lower() in ("0", "false", "no", "off"):
        return
    os.environ[_VARIABLE] = "1"
    # ONNX Runtime reads the variable only as it is imported.
    if runtime := sys.modules.get("onnxruntime"):
        runtime.disable_telemetry_events()
