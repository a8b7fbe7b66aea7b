"""ONNX Runtime is only ever imported here with its telemetry off, so nothing can be sent."""

import os
import subprocess
import sys

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"


def printed(script, value):
    variables = {name: text for name, text in os.environ.items() if name != VARIABLE}
    variables |= {} if value is None else {VARIABLE: value}
    return subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split()


@pytest.mark.parametrize("module", ["graphkiln", "graphkiln.runtime"])
@pytest.mark.parametrize(("given", "then"), [(None, "1"), ("", "1"), ("0", "0")])
def test_it_is_off_before_onnx_runtime_loads_unless_the_user_turned_it_on(module, given, then):
    script = f"import os, sys, {module}; print(os.getenv('{VARIABLE}'), *sys.modules)"
    value, *modules = printed(script, given)
    assert (value, "onnxruntime" in modules) == (then, False)


@pytest.mark.parametrize(("given", "calls"), [("", ["disable_telemetry_events"]), ("0", [])])
def test_it_is_turned_off_in_an_onnx_runtime_that_was_imported_first(given, calls):
    script = f"""
import os, sys, onnxruntime
os.environ["{VARIABLE}"] = "{given}"
def watch(frame, event, called):
    if event == "c_call" and "telemetry" in called.__name__:
        print(called.__name__)
sys.setprofile(watch)
import graphkiln
"""
    assert printed(script, "1") == calls
