"""The `config.pbtxt` with which Triton's ONNX Runtime backend opens a graph as its spec says."""

from collections.abc import Iterator, Mapping

from google.protobuf.text_encoding import CEscape

from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.providers import CUDA_PROVIDER
from graphkiln.tools.exports.triton_graph import Served

HEADER = "# Written by graphkiln export, which replaces this file for each new version."

# The backend's number for ORT_DISABLE_ALL. At any other level, it runs the unsound optimisers too.
_NO_OPTIMISER = "graph { level: 2 }"
# The backend overwrites these options of the accelerator from the model's own parameters, or with
# its defaults if those lack them. There, a choice goes by its number.
_OVERWRITTEN = {
    "arena_extend_strategy": {"kNextPowerOfTwo": "0", "kSameAsRequested": "1"},
    "cudnn_conv_algo_search": {"EXHAUSTIVE": "0", "HEURISTIC": "1", "DEFAULT": "2"},
    "gpu_mem_limit": {},
}


def text(name: str, graph: Served, spec: SessionSpec, library: str | None) -> str:
    """`library` is the path at which Triton finds that of `spec`."""
    lines = [HEADER, f'name: "{name}"', 'backend: "onnxruntime"', "max_batch_size: 0"]
    for kind, ends in ("input", graph.inputs), ("output", graph.outputs):
        # The backend takes [1] for a scalar. Without batching, Triton refuses an empty reshape.
        lines += (
            f"{kind} {{ name: {_quoted(end)} data_type: TYPE_{data_type} dims: {sizes or [1]} }}"
            for end, data_type, sizes in ends
        )
    lines += _settings(spec)
    if library is not None:
        lines.append(f"model_operations {{ op_library_filename: {_quoted(library)} }}")
    return "\n".join(lines) + "\n"


def _settings(spec: SessionSpec) -> Iterator[str]:
    is_cuda = spec.providers[0] == CUDA_PROVIDER
    yield f"instance_group {{ kind: {'KIND_GPU' if is_cuda else 'KIND_CPU'} }}"
    options = " ".join(
        f"parameters {{ key: {_quoted(name)} value: {_quoted(value)} }}"
        for name, value in spec.provider_options[0].items()
    )
    cuda = f' execution_accelerators {{ gpu_execution_accelerator {{ name: "cuda" {options} }} }}'
    yield f"optimization {{ {_NO_OPTIMISER}{cuda * is_cuda} }}"
    for name, value in _parameters(spec).items():
        yield f'parameters {{ key: "{name}" value {{ string_value: {_quoted(value)} }} }}'


def _parameters(spec: SessionSpec) -> Mapping[str, str]:
    found = {
        name: _OVERWRITTEN[name].get(value, value)
        for name, value in spec.provider_options[0].items()
        if name in _OVERWRITTEN
    }
    if spec.threads:
        found["intra_op_thread_count"] = str(spec.threads)
    if not spec.enable_mem_pattern:
        found["enable_mem_pattern"] = "0"
    return found


def _quoted(string: str) -> str:
    return f'"{CEscape(string.encode(errors="surrogateescape"), False)}"'
