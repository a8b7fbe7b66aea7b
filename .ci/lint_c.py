"""Lint the kernel library for each instruction set, with warnings as errors."""

import subprocess
import sys
import tempfile
from pathlib import Path

import ziglang

from graphkiln.backend.native import toolchain

WARNINGS = "-Wall", "-Wextra", "-Werror"
# Zig brings the C library's headers for every target, so no system compiler is needed.
HEADERS = Path(ziglang.__file__).with_name("lib") / "libc/include"


def lint(isa: toolchain.InstructionSet) -> int:
    if isa.name == "avx512":  # The tests build the others on any host.
        with tempfile.TemporaryDirectory() as folder:
            toolchain.objects(isa, WARNINGS, Path(folder))
    family = isa.machine.replace("x86_64", "x86")
    folders = f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"
    flags = [
        *(f"--target={isa.machine}-linux-gnu", f"-DNEEDS_{isa.name.upper()}", "-nostdlibinc"),
        *(f"-m{feature}" for feature in isa.features),
        *(f"-isystem{HEADERS / folder}" for folder in folders),
        *("-D__GLIBC_MINOR__=28", *WARNINGS, *toolchain.FLAGS),
        *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=50000"),
    ]
    tidy, sources = Path(sys.executable).with_name("clang-tidy"), toolchain.SOURCES.glob("*.c")
    # The analyser is slow, and the paths that it follows hardly depend on the instruction set.
    checks = [] if isa.name == "avx2" else ["--checks=-clang-analyzer-*"]
    return subprocess.call([tidy, "--quiet", *checks, *sorted(sources), "--", *flags])


if __name__ == "__main__":
    sys.exit(max(map(lint, toolchain.INSTRUCTION_SETS.values())))
