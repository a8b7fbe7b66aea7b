"""`graphkiln check`. A deployment host has only numpy and onnxruntime, so this uses argparse."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from graphkiln.errors import Code, GraphkilnError
from graphkiln_cli.terminal import counted, say, say_rows

if TYPE_CHECKING:
    from graphkiln.runtime.check import Check

_WORST_FIRST = "different", "unverified", "verified"
SUMMARY = "Show which session of a bundle opens here, and that it gives the builder's answers."


def _parser() -> argparse.ArgumentParser:
    status = "The exit status is 0 only if that is verified."
    parser = argparse.ArgumentParser("graphkiln check", description=f"{SUMMARY} {status}")
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="A bundle's folder.")
    parser.add_argument("--model", metavar="NAME", help="One graph of several. By default, all.")
    parser.add_argument("--threads", type=int, help="By default, as compiled.")
    for name, text in (
        ("fallback", "Fail if only the portable graph opens."),
        ("native", "Pass over sessions that need a native library."),
    ):
        parser.add_argument(f"--no-{name}", dest=name, action="store_false", help=text)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    return parser


def check(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = _parser().parse_args(arguments)
    import graphkiln.runtime.check
    from graphkiln.runtime.manifest import Manifest

    try:
        names = [given.model] if given.model else [m.name for m in Manifest.read_all(given.bundle)]
        results = {
            name: graphkiln.runtime.check.check(
                given.bundle,
                model=name,
                threads=given.threads,
                fallback=given.fallback,
                native=given.native,
            )
            for name in names
        }
    except GraphkilnError as error:
        say(f"error: {error.message}", error=True)
        if given.json:
            print(json.dumps({"error": {"code": error.code, "message": error.message}}))
        return 2 if error.code == Code.INVALID_OPTIONS else 1
    worst = min(results.values(), key=lambda result: _WORST_FIRST.index(result.verdict))
    if given.json:
        each = {"models": {name: dataclasses.asdict(result) for name, result in results.items()}}
        print(json.dumps(dataclasses.asdict(worst) | (each if names[1:] else {}), indent=2))
    else:
        host = "host", f"{worst.isa}, ONNX Runtime {worst.onnxruntime}"
        say_rows([host, *(row for result in results.values() for row in _rows(result))])
    return int(worst.verdict != "verified")


def _rows(result: "Check") -> list[tuple[str, str]]:
    kind = "with native kernels" if result.is_native else f"on {result.provider}"
    kind = "the portable graph" if result.is_portable else f"the compiled session, {kind}"
    same = f"it gives the builder's answers on {counted(result.tests, 'generated input')}"
    return [
        *(("skipped", f"a faster session: {reason}") for reason in result.passed_over),
        ("opens", f"{kind} ({', '.join(result.graphs)})"),
        ("verdict", f"{result.verdict}: {result.reason or same}"),
    ]
