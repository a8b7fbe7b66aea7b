"""The devices that `make devices` sets up, and what tests ask of any device."""

import json
import os
from pathlib import Path

import onnxruntime as ort

from tests.needs import missing

HOME = Path(__file__).parents[1] / ".devices"
SOFTWARE_ADAPTER = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


def use_software_vulkan():
    """Set this process and its children up for WebGPU on lavapipe, if that is installed."""
    for driver in HOME.glob("lavapipe/share/vulkan/icd.d/lvp_icd*.json"):
        os.environ |= dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(driver))
        os.environ[SOFTWARE_ADAPTER] = "1"


def need_webgpu():
    from graphkiln import targets

    if obstacle := targets.survey()[1].get("webgpu"):
        missing(f"{obstacle}; `make devices` installs software Vulkan")


def openvino_python():
    if not (HOME / "openvino/installed").exists():
        missing("`make devices` installs OpenVINO")
    return HOME / "openvino/bin/python"


def recorded_on_cpu(bundle, spec):
    """Open a session from its manifest entry with plain ONNX Runtime, and read its record."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    level = getattr(ort.GraphOptimizationLevel, spec["graph_optimization_level"])
    options.graph_optimization_level = level
    for entry in {**spec["config"], "session.record_ep_graph_assignment_info": "1"}.items():
        options.add_session_config_entry(*entry)
    providers = spec["providers"], spec["provider_options"]
    session = ort.InferenceSession(bundle / spec["model"], options, *providers)
    groups = session.get_provider_graph_assignment_info()
    return {n.name for g in groups if g.ep_name == "CPUExecutionProvider" for n in g.get_nodes()}


def assert_placed_as_reported(bundle, report):
    """In the whole session, and again in the segments."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    reported = {each.session_node for each in report.placement.back_offs}
    if manifest["session"] is not None:
        assert recorded_on_cpu(bundle, manifest["session"]) == reported
    if manifest["segments"] and not (manifest["session"] and manifest["stages"]):
        parts = (recorded_on_cpu(bundle, each["session"]) for each in manifest["segments"])
        assert set().union(*parts) == reported


def oldest_python():
    """An interpreter with only numpy and the oldest ONNX Runtime that we allow."""
    if not (HOME / "oldest/installed").exists():
        missing("`make devices` installs the oldest ONNX Runtime")
    return HOME / "oldest/bin/python"
