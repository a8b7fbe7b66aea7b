"""The walk through docs/patterns.md gives the output that the page shows."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.service.harness import GRAPHKILN

ROOT = Path(__file__).parents[2]


def test_from_a_pattern_file_to_a_partitioned_model(services, digits, tmp_path):
    page = (
        (ROOT / "docs/patterns.md")
        .read_text()
        .replace("http://127.0.0.1:8000", services("redis").rest_url)
    )
    shutil.copy(digits, tmp_path / "digits.onnx")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    steps = re.findall(r"```(sh|python)\n([^`]*)```\n(?:```\n([^`]*)```)?", page)
    assert [kind for kind, _, _ in steps] == ["sh", "python", "sh", "python"]
    for kind, text, shown in steps:
        command = (
            shlex.split(text.replace("\\\n", "")) if kind == "sh" else [sys.executable, "-c", text]
        )
        command = [*GRAPHKILN, *command[1:]] if command[0].endswith("graphkiln") else command
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert set(shown.splitlines()) - {"..."} <= set(printed.splitlines())
        assert command[0] != "curl" or '"cache":"hit"' in printed
