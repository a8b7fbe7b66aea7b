"""Model folders as people have them: a chat model and Whisper, on one thread."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.corpus import REVISIONS
from benchmarks.measure import print_table
from benchmarks.workspace import ROOT, Workspace, graphkiln_command
from graphkiln.backend.native import toolchain

_CHAT, _WHISPER, _VOICES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai/whisper-tiny",
    "rhasspy/piper-voices",
)
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_BUDGETS = "0.05 --error-metric logits:kl", "0.4"
_RACES = {
    "64 1": "SmolLM2, a step with 64 cached tokens",
    "1024 1": "SmolLM2, a step with 1,024",
    "0 64": "SmolLM2, a prompt of 64 tokens",
    "0 512": "SmolLM2, a prompt of 512",
}


def _folder(workspace: Workspace, name: str) -> Path:
    if (folder := workspace.folder / "folders" / name).exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command: list[object] = [workspace.loaders() / "python", "-m", "optimum.exporters.onnx"]
        if name == "whisper":
            command += "--model", _WHISPER, "--task", "automatic-speech-recognition-with-past"
        elif name == "smollm2":
            command += "--model", _CHAT, "--task", "text-generation-with-past"
        else:
            command = [
                workspace.genai_builder() / "python",
                "-m",
                "onnxruntime_genai.models.builder",
            ]
            command += "-m", _CHAT, "-p", "int4", "-e", "cpu", "-c", f"{scratch}/cache"
            command += "--extra_options", "hf_token=false", "--output"
        subprocess.run(
            [*map(str, command), f"{scratch}/made"], check=True, stdout=subprocess.DEVNULL
        )
        return Path(scratch, "made").rename(folder)


def _graphkiln(*arguments: object) -> None:
    subprocess.run(graphkiln_command(*arguments), check=True, stdout=subprocess.DEVNULL)


def _race(workspace: Workspace, *arguments: object, **variables: str) -> Any:
    command = [
        workspace.loaders() / "python",
        "-P",
        ROOT / "benchmarks/applications.py",
        *arguments,
    ]
    printed = subprocess.check_output(
        list(map(str, command)), env=os.environ | {"PYTHONPATH": str(ROOT), **variables}
    )
    return json.loads(printed.splitlines()[-1])


def _with_avx2_alone(workspace: Workspace, chat: Path, work: Path) -> Iterator[list[object]]:
    """Where the CPU has AVX-512, and can hide it from both sessions."""
    if not {"avx512f", "cpuid_fault"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return
    hiding, source = work / "hiding.so", Path(__file__).with_name("avx2_alone.c")
    toolchain.compile_c(["-std=gnu23", "-shared", "-fPIC", source, "-o", hiding], work, work)
    _graphkiln("compile", chat, "-o", work / "avx2", "--threads", 1, "--target", "cpu:avx2")
    races = _race(workspace, "text", chat, work / "avx2", LD_PRELOAD=str(hiding))["races"]
    yield from (_times(f"{title}, with AVX2 alone", races[key]) for key, title in _RACES.items())


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _sizes(name: str, source: Path, work: Path) -> list[object]:
    _graphkiln("compile", source, "-o", bundle := work / name, "--threads", 1)
    _graphkiln("export", bundle, "--slim", work / "slim")
    summary, size = json.loads((bundle / "report.json").read_bytes())["summary"], _megabytes(source)
    shares = (
        f"{each:.0f} ({each / size:.2f})" for each in map(_megabytes, (bundle, work / "slim"))
    )
    return [name, summary["verdict"], round(summary["seconds"]), round(size), *shares]


def _times(title: str, race: list[dict[str, float]]) -> list[object]:
    return [title, *(f"{each['ms']:.1f}" for each in race), f"{race[1]['speed_up']:.2f}"]


def _lower_rows(results: list[dict[str, float]]) -> Iterator[list[object]]:
    names = (
        "the original",
        "onnxruntime-genai's int4 model",
        *(f"`--max-error {b}`" for b in _BUDGETS),
    )
    for name, each in zip(names, results, strict=True):
        speed = round(1000 / each["ms"]), f"{each['speed_up']:.2f}"
        yield [
            name,
            *speed,
            f"{each['error']:.2g}",
            f"{each['kl']:.2g}",
            f"{each['same_tokens']:.0%}",
        ]


def run(workspace: Workspace) -> None:
    """Print the tables."""
    chat, whisper = (_folder(workspace, name) for name in ("smollm2", "whisper"))
    voice = [
        hf_hub_download(_VOICES, f, revision=REVISIONS[_VOICES]) for f in (_VOICE, f"{_VOICE}.json")
    ]
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        work = Path(scratch)
        header = "Folder", "Verdict", "Compile s", "Folder MB", "Bundle MB", "Slim MB"
        print_table("Folders", header, (_sizes(each.name, each, work) for each in (chat, whisper)))
        _graphkiln("export", work / "whisper", "--pretrained", work / "exported")
        text = _race(workspace, "text", chat, work / "smollm2")
        speech = _race(workspace, "speech", whisper, work / "exported", *voice)
        rows = [_times(title, text["races"][key]) for key, title in _RACES.items()]
        rows += _with_avx2_alone(workspace, chat, work)
    rows.append(_times("Whisper, from audio to text through optimum", speech["race"]))
    print_table("At unchanged precision", ("Work", "Original ms", "graphkiln ms", "Speed-up"), rows)
    header = "SmolLM2 generates the original's text", "Whisper hears the original's words"
    answers = ["yes" if same else "no" for same in (text["is_same"], speech["is_same"])]
    print_table("Text and words", header, [answers])
    _decode_in_lower_precision(workspace, chat)


def _decode_in_lower_precision(workspace: Workspace, chat: Path) -> None:
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        samples, bundles = (
            Path(scratch, "samples"),
            [Path(scratch, str(n)) for n in range(len(_BUDGETS))],
        )
        _race(workspace, "samples", chat, samples)
        for budget, bundle in zip(_BUDGETS, bundles, strict=True):
            flags = "--threads", 1, "--sample", samples, "--max-error", *budget.split()
            _graphkiln("compile", chat, "-o", bundle, *flags)
        lower = _race(workspace, "lower", chat, _folder(workspace, "smollm2-genai"), *bundles)
    header = (
        "SmolLM2",
        "Tokens a second",
        "Speed-up",
        "Error in the logits",
        "KL",
        "Same next token",
    )
    print_table("Decoding in lower precision", header, _lower_rows(lower))
