"""Compile C into a shared library, with the clang that the `ziglang` package brings.

The kernel library's objects are the same for every model, so they are cached. Each is compiled when
a model first needs it, and the linker keeps only the functions that the model reaches. Generated
code is compiled afresh: it tells of a user's model, and so must not stay behind in a cache.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from graphkiln.runtime import capacity
from graphkiln.runtime.host import loads_libraries

SOURCES = Path(__file__).with_name("c")

FLAGS = (
    *("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
    # Each ONNX operator rounds its own result, and its integers wrap.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno"),
    # The code is vectorised already, and more of that only takes time.
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fno-crash-diagnostics"),
    *("-ffunction-sections", "-fdata-sections"),
)
# A symbol that nothing defines must fail here, and not on the host that loads the library.
_LINK_FLAGS = "-shared", "-s", "-Wl,--gc-sections", "-Wl,-z,defs"
# It must run on any CPU, in order to refuse one.
_BASELINE_SOURCE = "operators.c"
_DIGEST_BYTES = hashlib.sha256().digest_size
# The name of a function or a variable that a source defines for the others.
_DEFINITION = re.compile(
    rb"^(?!static|typedef|INLINE|OVERLOADED)\w[\w *]*[ *](\w+)(?:[(\[]| =)", re.MULTILINE
)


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
    if not loads_libraries():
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
    cache = _writable_cache(folder)
    source = [*isa.flags(), *FLAGS, *flags, f"-I{SOURCES}", "-c", "kernels.c", "-o", "kernels.o"]

    def link(names: Iterable[str], cache: Path) -> None:
        files = "-o", "kernels.so", "kernels.o", *sorted(names), "-lm"
        compile_c([*isa.flags(), *FLAGS, *flags, *_LINK_FLAGS, *files], folder, cache)

    with ThreadPoolExecutor(1) as pool:
        # On a first compile, the sources that the code names need not wait for it.
        named = [each for each in _sources() if any(n.decode() in code for n in _defined_in(each))]
        early = pool.submit(objects, isa, flags, folder, named)
        compile_c(source, folder, cache)
        early.result()
    try:
        link(_needed_objects(isa, flags, folder), cache)
    except ToolchainError:
        everything = objects(isa, flags, folder)  # A macro may hide a definition.
        try:
            link(everything, cache)
        except ToolchainError:
            if cache == folder:
                raise
            # If it works without the compiler's own cache, then that is damaged.
            link(everything, folder)
            shutil.rmtree(cache / "zig", ignore_errors=True)
    return folder / "kernels.so"


def _needed_objects(isa: InstructionSet, flags: Sequence[str], folder: Path) -> list[str]:
    """Those that `kernels.o` reaches. An object has the name of each symbol that it refers to."""
    rest = {source: _defined_in(source) for source in _sources()}
    names, wave = ["kernels.o"], [SOURCES / _BASELINE_SOURCE]
    while wave:
        names += objects(isa, flags, folder, wave)
        rest = {source: symbols for source, symbols in rest.items() if source not in wave}
        linked = b"".join((folder / name).read_bytes() for name in names)
        wave = [each for each in rest if any(name + b"\0" in linked for name in rest[each])]
    return names[1:]


def _sources() -> list[Path]:
    return sorted(SOURCES.glob("*.c"))


def _defined_in(source: Path) -> list[bytes]:
    return _DEFINITION.findall(source.read_bytes())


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
def _digest_of_headers() -> str:
    _zig()
    files = (path.name.encode() + path.read_bytes() for path in sorted(SOURCES.glob("*.h")))
    return hashlib.sha256(b"\0".join([metadata.version("ziglang").encode(), *files])).hexdigest()


def _writable_cache(otherwise: Path) -> Path:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError:  # A read-only home only costs time.
        return otherwise
    return cache_folder()


def objects(
    isa: InstructionSet, flags: Sequence[str], folder: Path, sources: Sequence[Path] | None = None
) -> list[str]:
    """Put the objects of `sources`, or of all the kernel library, into `folder`, and name them.

    The folder is for one instruction set and one set of flags, so an object that it has is kept.
    An entry of the cache starts with its object's digest. One that is damaged, or that another
    compile is still writing, is therefore compiled again.
    """

    def object_of(source: Path) -> str:
        arguments = [*isa.flags(baseline=source.name == _BASELINE_SOURCE), *FLAGS, *flags]
        recipe = f"{_digest_of_headers()}{arguments}".encode() + source.read_bytes()
        key = hashlib.sha256(recipe).hexdigest()[:24]
        entry, path = cache_folder() / f"{source.stem}-{key}.o", folder / f"{source.stem}.o"
        if path.exists():
            return path.name
        with contextlib.suppress(OSError):
            stored = entry.read_bytes()
            if stored == _with_digest(code := stored[_DIGEST_BYTES:]):
                path.write_bytes(code)
                return path.name
        compile_c([*arguments, "-c", source, "-o", path.name], folder, _writable_cache(folder))
        with contextlib.suppress(OSError):
            entry.write_bytes(_with_digest(path.read_bytes()))
        return path.name

    with ThreadPoolExecutor(capacity.cores()) as pool:
        return list(pool.map(object_of, _sources() if sources is None else sources))


def _with_digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code
