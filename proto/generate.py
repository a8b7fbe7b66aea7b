"""Regenerate the gRPC stubs from the .proto sources; with --check, fail if they are stale."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = "proto/graphkiln/v1"
STUBS = "graphkiln/protocol/stubs"


def generate() -> dict[str, bytes]:
    """Run protoc, and return the contents of each stub by its file name."""
    plugins = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            [
                *(sys.executable, "-m", "grpc_tools.protoc"),
                # protoc derives Python imports from a source's path, so it is shown the sources
                # at the place of the stubs.
                f"--proto_path={STUBS}={SOURCES}",
                f"--python_out={out}",
                f"--grpc_python_out={out}",
                f"--mypy_out=quiet:{out}",
                f"--mypy_grpc_out=quiet:{out}",
                *(f"{STUBS}/{path.name}" for path in sorted((ROOT / SOURCES).glob("*.proto"))),
            ],
            cwd=ROOT,
            env={**os.environ, "PATH": plugins},
            check=True,
        )
        return {path.name: path.read_bytes() for path in Path(out, STUBS).iterdir()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check

    wanted = generate()
    present = {path.name: path.read_bytes() for path in (ROOT / STUBS).glob("*_pb2*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        print(f"stale stubs: {', '.join(stale)}; run `python proto/generate.py`", file=sys.stderr)
        return 1
    for name in stale:
        if name in wanted:
            (ROOT / STUBS / name).write_bytes(wanted[name])
        else:
            (ROOT / STUBS / name).unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
