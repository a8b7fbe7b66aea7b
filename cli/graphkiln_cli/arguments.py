"""Arguments that several commands share, and how they are spelled."""

from pathlib import Path
from typing import Annotated, Any

import typer

Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--sample",
        metavar="FILE",
        help="Inputs to verify on: an .npz or JSON file, .npy files named after their inputs, or "
        "a folder of samples. Repeatable.",
    ),
]
Model = Annotated[
    Path, typer.Argument(help="An ONNX file with its data beside it, or a folder or zip.")
]
Bundle = Annotated[Path, typer.Argument(help="The folder that a compile wrote, or its zip.")]
GraphName = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="Which graph, if the bundle has several."),
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="GRAPHKILN_SERVER",
        help="Use a service, at http://HOST:PORT, or https://, grpc:// or grpcs://.",
    ),
]
ApiKey = Annotated[
    str | None,
    typer.Option(help="The service's key. Other users can see flags: prefer GRAPHKILN_API_KEY."),
]
CaFile = Annotated[
    Path | None, typer.Option(help="Certificates to trust for the service, or GRAPHKILN_CA_FILE.")
]
Timeout = Annotated[
    float | None, typer.Option(help="Seconds to give the service in all, or GRAPHKILN_TIMEOUT.")
]
DataDir = Annotated[
    Path | None,
    typer.Option(help="The service's data folder.", show_default="~/.local/share/graphkiln"),
]
StoreUrl = Annotated[
    str | None,
    typer.Option(
        metavar="s3://BUCKET/PREFIX", help="Keep the store in S3, not in the data folder."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def repeatable(flag: str, metavar: str, text: str, *aliases: str) -> Any:
    """An option that may be given several times."""
    return typer.Option(flag, *aliases, metavar=metavar, help=f"{text} Repeatable.")


def read_options(path: Path) -> dict[str, Any]:
    """Read a file of options, as REST takes them. A fault is given with its line."""
    import yaml

    from graphkiln.options import Options
    from graphkiln.pattern_format import documents

    values, tree = documents.parse(documents.read(path, "options"), path.name)
    if not isinstance(values, dict) or len(values) != len(tree.value):
        raise documents.fault(path.name, 'expected names and values, such as {"threads": 1}')
    options: dict[str, Any] = {}
    for (key, value), (key_node, node) in zip(values.items(), tree.value, strict=True):
        option = Options.respelled({str(key): value})
        if "keep" in option:  # A name such as 1.10 or 007 is not a number.
            names = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if all(isinstance(each, yaml.ScalarNode) for each in names):
                option["keep"] = [each.value for each in names]
        files = [given] if isinstance(given := option.get("patterns"), str) else given
        if isinstance(files, list):  # Paths are from the file's own folder.
            option["patterns"] = [path.parent / e if isinstance(e, str) else e for e in files]
        faults = [] if "patterns" in option else Options.faults(option)
        faults += (f"{name!r} is given twice" for name in option.keys() & options.keys())
        if faults:
            raise documents.fault(path.name, "; ".join(faults), key_node.start_mark.line)
        options |= option
    return options
