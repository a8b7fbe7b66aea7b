"""The devices that sessions are built for. A target's name is `device[:variant]`."""

from collections.abc import Callable

from graphkiln.errors import Code, GraphkilnError
from graphkiln.targets import cpu, cuda, openvino, webgpu
from graphkiln.targets.target import CPU, Target, UnavailableError

_DEVICES: dict[str, Callable[[], list[Target]]] = {
    CPU: cpu.variants,
    "cuda": cuda.variants,
    "openvino": openvino.variants,
    "webgpu": webgpu.variants,
}
"""Each lists its variants that start on this host, or raises `UnavailableError`."""


def survey() -> tuple[list[Target], dict[str, str]]:
    """The targets that start on this host, and for each other device the reason why not."""
    found, obstacles = [], {}
    for device, variants in _DEVICES.items():
        try:
            found += variants()
        except UnavailableError as error:
            obstacles[device] = str(error)
    return found, obstacles


def available() -> list[Target]:
    """The targets that this host can build for; of each device, the host's own variant first."""
    return survey()[0]


def resolve(name: str) -> Target:
    """Find a target on this host. A bare device name means the host's own variant."""
    fault = f"unknown target {name!r}"
    try:
        for target in _DEVICES.get(name.partition(":")[0], list)():
            if name in (target.name, target.device):
                return target
    except UnavailableError as error:
        fault = f"target {name!r} does not start ({error})"
    offered = ", ".join(target.name for target in available())
    raise GraphkilnError(Code.UNKNOWN_TARGET, f"{fault}: this host offers {offered}")
