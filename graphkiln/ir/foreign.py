"""Recognise what people send in place of an ONNX model, and say how to get one."""

import re
import zipfile
from pathlib import Path

_HUB = "for a Hugging Face model, `optimum-cli export onnx --model FOLDER out/`"
_TF2ONNX = "convert it with `python -m tf2onnx.convert {} --output model.onnx`"

PYTORCH = (
    "this is a PyTorch file, not ONNX; load the model in PyTorch and call "
    f'`torch.onnx.export(model, example_inputs, "model.onnx")`, or, {_HUB}'
)
SAFETENSORS = (
    "this is a safetensors file, which holds weights but no graph; load them into the model and "
    f"export that with `torch.onnx.export`, or, {_HUB}"
)
SAVED_MODEL = "this is a TensorFlow SavedModel; " + _TF2ONNX.format("--saved-model FOLDER")
_GRAPH_DEF = "this is a TensorFlow graph; " + _TF2ONNX.format(
    "--graphdef FILE --inputs NAME:0 --outputs NAME:0"
)
_KERAS = (
    "this is a Keras (TensorFlow) file; load it and call "
    '`model.export("model.onnx", format="onnx")`'
)

_BY_START = {
    rb"\x80[\x02-\x05].{40}": PYTORCH,
    rb'.{4}\x00{4}\{\s*"': SAFETENSORS,
    rb"\x89HDF": _KERAS,
    # The page sends only the start of such a file.
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.format_version|archive_format)": PYTORCH,
    rb"PK\x03\x04.{26}metadata\.json.*keras": _KERAS,
    rb".{4}TFL3": "this is a TensorFlow Lite file; " + _TF2ONNX.format("--tflite FILE"),
    rb"\x08\x01\x12": SAVED_MODEL,
    rb"\x0a.{1,4}\x0a.*\x12.(Placeholder|Const|NoOp|VariableV2)": _GRAPH_DEF,
    rb".{4}ORTM": "this is in ONNX Runtime's own format; give the .onnx file that it was made from",
    rb"GGUF": f"this is a GGUF file; export from the original weights: {_HUB}",
    rb"\x1f\x8b": "this is a gzip file; unpack it first",
    rb"(?i)\s*<(!doctype )?html": "not an ONNX model but a web page; download the raw file",
}
_BY_MEMBER = {
    "data.pkl": PYTORCH,
    "archive_format": PYTORCH,
    "serialized_exported_program.json": PYTORCH,
    "model.weights.h5": _KERAS,
}


def explain(path: Path) -> str | None:
    """What a file is, if it is of a known kind. Only its first bytes and a zip's list are read."""
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names and all(name.endswith(".npy") for name in names):
            return "this is an .npz file of arrays; give it as a sample"
        is_onnx = any(name.lower().endswith(".onnx") for name in names)
        return next((_BY_MEMBER[n] for n in _BY_MEMBER if n in names and not is_onnx), None)
    return next((text for start, text in _BY_START.items() if re.match(start, head, re.S)), None)
