"""The release number, and the finer version that cached results are keyed on."""

import functools
import hashlib
from pathlib import Path

__version__ = "0.1.0"

_COMPILER_LIBRARIES = ("numpy", "onnx", "onnx-ir", "ziglang")


@functools.cache
def compiler_version() -> str:
    """Name this exact compiler: the release, and a hash of its source and its libraries' versions.

    The release number alone would let a changed checkout serve the results of the old code.
    """
    from importlib import metadata

    root = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.[ch]")]):
        name = path.relative_to(root)
        if name.parts[0] not in ("client", "protocol"):
            digest.update(name.as_posix().encode() + b"\0" + path.read_bytes())
    for library in _COMPILER_LIBRARIES:  # ziglang is only installed on Linux.
        versions = [each.version for each in metadata.distributions(name=library)]
        digest.update(f"{library}=={versions[:1]}".encode())
    return f"{__version__}+{digest.hexdigest()[:12]}"
