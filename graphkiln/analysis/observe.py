"""Run a graph once, and read the shape of each tensor from ONNX Runtime's profile."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.shapes import Fact
from graphkiln.backend.build import quiet_options
from graphkiln.ir import protos
from graphkiln.ort.running import run_part
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.opening import open_model
from graphkiln.verification.samples import Feed

# A long loop leaves an event for each node of each iteration.
_MAX_PROFILE_BYTES = 256 << 20


def observe(path: Path, spec: SessionSpec, feed: Feed | None) -> dict[str, Fact]:
    """What the main graph's nodes made, by name; nothing if the model does not run."""
    if feed is None:
        return {}
    model = protos.read_graph(path)
    for body in protos.bodies(model):  # The profile does not escape names.
        for index, node in enumerate(body.node):
            node.name = str(index) if body is model.graph else ""
    outputs = {f"{n.name}_kernel_time": list(filter(None, n.output)) for n in model.graph.node}
    options = quiet_options(replace(spec, graph_optimization_level="ORT_DISABLE_ALL"))
    options.enable_profiling, options.enable_mem_pattern = True, False
    options.add_session_config_entry("session.disable_prepacking", "1")
    folder = str(path.parent.absolute())
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = str(Path(scratch, "profile"))
        try:
            session = open_model(model.SerializeToString(), spec, options)
            run_part(session, feed)
            profile = Path(session.end_profiling())
            if profile.stat().st_size > _MAX_PROFILE_BYTES:
                return {}
            events = json.loads(profile.read_text(errors="replace"), strict=False)
        except Exception:  # ONNX Runtime's errors share no base class; verification reports them.
            return {}
    found = {}
    for event in events:
        made = event.get("args", {}).get("output_type_shape", ())
        if len(made) == len(tensors := outputs.get(event["name"], ())):
            for name, entry in zip(tensors, made, strict=True):
                ((dtype, shape),) = entry.items()
                found[name] = Fact(ir.DataType.__members__.get(dtype.upper()), tuple(shape))
    return found
