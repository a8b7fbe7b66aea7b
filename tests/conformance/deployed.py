"""Run bundles as a deployment host does, with nothing but numpy and ONNX Runtime.

As a program, it answers each pickled (bundle, feeds) on its input with the outputs of each way to
open that bundle, or with the error as text.
"""

import ctypes
import json
import pickle
import sys
import warnings
from unittest import mock

import numpy as np
import onnxruntime as ort

import graphkiln

_BFLOAT16 = 16


def outputs(session, feed):
    """Numpy lacks bfloat16, so such tensors come and go as their bits, in uint16."""
    if not any(each.type == "tensor(bfloat16)" for each in session.get_inputs()):
        return session.run(None, feed)
    wrap = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    results = session.run_with_ort_values(None, {k: wrap(v, _BFLOAT16) for k, v in feed.items()})
    bits = (ctypes.string_at(each.data_ptr(), each.tensor_size_in_bytes()) for each in results)
    pairs = zip(bits, results, strict=True)
    return [np.frombuffer(data, np.uint16).reshape(each.shape()) for data, each in pairs]


def loaded(bundle):
    return graphkiln.load_session(bundle, threads=1)


def fallen_back(bundle):
    """What `load_session` opens on a host that no session suits."""
    with mock.patch("graphkiln.runtime.session.entries_for_host", return_value=[]):
        return loaded(bundle)


def from_manifest(bundle):
    """What a program in another language opens."""
    spec = json.loads((bundle / "manifest.json").read_text())["session"]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    level = getattr(ort.GraphOptimizationLevel, spec["graph_optimization_level"])
    options.graph_optimization_level = level
    for entry in spec["config"].items():
        options.add_session_config_entry(*entry)
    return ort.InferenceSession(
        bundle / spec["model"],
        options,
        spec["providers"],
        disabled_optimizers=spec["disabled_optimizers"],
    )


def answer(open_, bundle, feeds):
    try:
        session = open_(bundle)
        return [outputs(session, feed) for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return str(error)


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore", graphkiln.HostMismatchWarning)
    pickle.dump(ort.__version__, sys.stdout.buffer)
    sys.stdout.flush()
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        ways = {way.__name__: answer(way, *request) for way in (loaded, fallen_back, from_manifest)}
        pickle.dump(ways, sys.stdout.buffer)
        sys.stdout.flush()
