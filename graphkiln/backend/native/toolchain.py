"""Compile C into a shared library, with the clang that the `ziglang` package brings.

The kernel library's objects are the same for every model, so they are cached. Generated code is
compiled afresh: it tells of a user's model, and so must not stay behind in a cache.
"""

import functools
import hashlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).with_name("c")

FLAGS = (
    *("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
    # Each ONNX operator rounds its own result, and its integers wrap.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno"),
    # The code is vectorised already, and more of that only takes time.
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fno-crash-diagnostics"),
)
# It must run on any CPU, in order to refuse one.
_BASELINE_SOURCE = "operators.c"


class ToolchainError(Exception):
    """Why no library can be built here."""


@dataclass(frozen=True)
class InstructionSet:
    """What a library is compiled for."""

    name: str
    machine: str
    features: tuple[str, ...]
    """As both LLVM and Linux spell them."""

    def flags(self, *, baseline: bool = False) -> list[str]:
        """Those that choose this instruction set, or else the plainest of its architecture."""
        cpu = "+".join(["baseline", *(() if baseline else self.features)])
        target = f"{self.machine}-linux-gnu.2.28"
        return ["-target", target, f"-mcpu={cpu}", f"-DNEEDS_{self.name.upper()}"]


_AVX2 = "avx2", "fma"
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("avx512", "x86_64", (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")),
        InstructionSet("avx2", "x86_64", _AVX2),
        InstructionSet("neon", "aarch64", ()),
    )
}


def for_host(isa: str) -> InstructionSet:
    """The instruction set for a target's `isa`, if this system can load what is built for it."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        raise ToolchainError("they are built for Linux with glibc only")
    if isa not in INSTRUCTION_SETS:
        raise ToolchainError(f"they need AVX2, AVX-512 or NEON, and the target is for {isa} CPUs")
    _zig()
    return INSTRUCTION_SETS[isa]


def cache_folder() -> Path:
    """Where objects are kept between compiles."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphkiln")  # noqa: PTH111


def build_library(code: str, isa: InstructionSet, folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compile `code` with the kernel library, in `folder`. Equal code gives equal bytes."""
    cache = cache_folder()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError:  # A read-only home only costs time.
        cache = folder
    objects = _objects(isa, tuple(flags), cache)
    (folder / "kernels.c").write_text(code, encoding="ascii")
    link: list[str | Path] = ["-shared", "-s", "-o", "kernels.so", "kernels.c", *objects, "-lm"]
    compile_c([*isa.flags(), *FLAGS, *flags, f"-I{SOURCES}", *link], folder, cache)
    return folder / "kernels.so"


def compile_c(arguments: Sequence[str | Path], folder: Path, cache: Path) -> None:
    """Run the C compiler in `folder`. It keeps its builds of the C library's stubs in `cache`."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache.absolute() / "zig"), "ZIG_LOCAL_CACHE_DIR": own}
        try:
            done = subprocess.run(
                [_zig(), "cc", *arguments],
                cwd=folder,
                env={**os.environ, **caches},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise ToolchainError(f"the C compiler does not start: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise ToolchainError(f"the C compiler has failed: {cause.rpartition('error: ')[2][:200]}")


def _zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ToolchainError("the ziglang package, which has the C compiler, is not installed")
    return Path(spec.origin).with_name("zig")


@functools.cache
def _digest_of_sources() -> str:
    _zig()
    files = (path.name.encode() + path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return hashlib.sha256(b"\0".join([metadata.version("ziglang").encode(), *files])).hexdigest()


def _objects(isa: InstructionSet, flags: tuple[str, ...], cache: Path) -> list[Path]:
    """Each object appears whole or not at all, so compiles may share the cache."""

    def object_of(source: Path) -> Path:
        arguments = [*isa.flags(baseline=source.name == _BASELINE_SOURCE), *FLAGS, *flags]
        key = hashlib.sha256(f"{_digest_of_sources()}{arguments}".encode()).hexdigest()[:24]
        path = cache.absolute() / f"{source.stem}-{key}.o"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                compile_c([*arguments, "-c", source, "-o", "new.o"], Path(scratch), cache)
                with Path(scratch, "new.o").open("rb") as file:
                    os.fsync(file.fileno())
                Path(scratch, "new.o").replace(path)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(object_of, sorted(SOURCES.glob("*.c"))))
