"""Compile C into a shared library, with the clang that the `ziglang` package brings.

The kernel library's objects are the same for every model, so they are cached. Generated code is
compiled afresh: it tells of a user's model, and so must not stay behind in a cache.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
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
_DIGEST_BYTES = hashlib.sha256().digest_size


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
    (folder / "kernels.c").write_text(code, encoding="ascii")
    link = ["-shared", "-s", "-o", "kernels.so", "kernels.c", *objects(isa, flags, folder), "-lm"]
    arguments, cache = (
        [*isa.flags(), *FLAGS, *flags, f"-I{SOURCES}", *link],
        _writable_cache(folder),
    )
    try:
        compile_c(arguments, folder, cache)
    except ToolchainError:
        if cache == folder:
            raise
        # If it works without the compiler's own cache, then that is damaged.
        compile_c(arguments, folder, folder)
        shutil.rmtree(cache / "zig", ignore_errors=True)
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


def _writable_cache(otherwise: Path) -> Path:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError:  # A read-only home only costs time.
        return otherwise
    return cache_folder()


def objects(isa: InstructionSet, flags: Sequence[str], folder: Path) -> list[str]:
    """Put the kernel library's objects into `folder`, and return their names.

    An entry of the cache starts with its object's digest. One that is damaged, or that another
    compile is still writing, is therefore compiled again.
    """

    def object_of(source: Path) -> str:
        arguments = [*isa.flags(baseline=source.name == _BASELINE_SOURCE), *FLAGS, *flags]
        key = hashlib.sha256(f"{_digest_of_sources()}{arguments}".encode()).hexdigest()[:24]
        entry, path = cache_folder() / f"{source.stem}-{key}.o", folder / f"{source.stem}.o"
        with contextlib.suppress(OSError):
            stored = entry.read_bytes()
            if stored == _with_digest(code := stored[_DIGEST_BYTES:]):
                path.write_bytes(code)
                return path.name
        compile_c([*arguments, "-c", source, "-o", path.name], folder, _writable_cache(folder))
        with contextlib.suppress(OSError):
            entry.write_bytes(_with_digest(path.read_bytes()))
        return path.name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(object_of, sorted(SOURCES.glob("*.c"))))


def _with_digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code
