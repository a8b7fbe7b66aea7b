"""Compile a corpus model as a user would, with this checkout of graphkiln or with another."""

import compileall
import os
import shutil
import sys
from pathlib import Path

from benchmarks.measure import Cost, cost_of
from benchmarks.workspace import Workspace, graphkiln_command

_PACKAGES = ("graphkiln", "workers/graphkiln_workers", "service/graphkiln_service")
_PACKAGES += ("cli/graphkiln_cli",)


def copy_checkout(checkout: Path, folder: Path) -> None:
    """Copy the packages and compile their bytecode, as installing would, so that times are fair."""
    for package in _PACKAGES:
        shutil.copytree(checkout / package, folder / Path(package).name)
    compileall.compile_dir(folder, quiet=1)


def try_compile(
    workspace: Workspace,
    name: str,
    out: Path,
    *flags: object,
    packages: Path | None = None,
) -> Cost:
    """Compile a model with its samples.

    `packages` is a folder that `copy_checkout` filled.
    """
    samples = [f"--sample={sample}" for sample in workspace.samples(name)]
    arguments = ["compile", workspace.model(name), "-o", out, *flags, *samples]
    command, variables = graphkiln_command(*arguments), dict(os.environ)
    if packages:
        command[:1] = [sys.executable, "-P", "-m", "graphkiln_cli"]
        variables["PYTHONPATH"] = str(packages)
    if not (cost := cost_of(command, variables)).succeeded:
        print(f"this fails: {' '.join(command)}", file=sys.stderr)
    return cost


def compile_verified(
    workspace: Workspace, name: str, out: Path, *flags: object, packages: Path | None = None
) -> Cost:
    """As `try_compile`, but anything short of a verified bundle ends the benchmark."""
    cost = try_compile(workspace, name, out, *flags, "--require-verified", packages=packages)
    if not cost.succeeded:
        raise RuntimeError(f"{name} does not compile to a verified bundle")
    return cost
