"""Find out which of ONNX Runtime's optimisers change a model, from its log in a child process."""

import json
import sys
from pathlib import Path

import onnxruntime as ort

from graphkiln.ort.session import open_session
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.optimisers import GROUPS, logged


def suspects(folder: Path, spec: SessionSpec) -> list[str]:
    """Optimisers that could be behind a wrong session: those that changed the graph come first."""
    ran, has_opened = logged(__name__, [str(folder), json.dumps(vars(spec))])
    changed = [name for name, has_changed in ran if has_changed]
    # One that fails may not get as far as its log line, so the others are suspects too.
    names = changed if has_opened else changed + [name for name, _ in ran]
    rules = (each for name in names for each in GROUPS.get(name, [name]))
    allowed = {*(spec.allowed_optimizers or ()), *spec.vnni_optimizers}
    return [name for name in dict.fromkeys(rules) if name in allowed]


if __name__ == "__main__":
    ort.set_default_logger_severity(1)
    _spec = SessionSpec(**json.loads(sys.argv[2]))
    open_session(Path(sys.argv[1]), _spec, log_severity_level=1, intra_op_num_threads=1)
