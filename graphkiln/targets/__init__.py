"""The devices that sessions are built for. A target's name is `device[:variant]`."""

from graphkiln.errors import Code, GraphkilnError
from graphkiln.targets import cpu
from graphkiln.targets.target import Target

__all__ = ["Target", "available", "resolve"]


def available() -> list[Target]:
    """The targets that this host can build for; of each device, the host's own variant first."""
    return cpu.variants()


def resolve(name: str) -> Target:
    """Find a target on this host. A bare device name means the host's own variant."""
    targets = available()
    for target in targets:
        if name in (target.name, target.device):
            return target
    offered = ", ".join(target.name for target in targets)
    raise GraphkilnError(
        Code.UNKNOWN_TARGET, f"unknown target {name!r}: this host offers {offered}"
    )
