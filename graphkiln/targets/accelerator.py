"""What the targets other than the CPU have in common."""

from typing import Any

from graphkiln.ort.session import VERSION, OrtError
from graphkiln.runtime import providers
from graphkiln.runtime.host import ANY_ISA, VNNI, Fingerprint, adapter, has_feature
from graphkiln.targets import support
from graphkiln.targets.target import Target, UnavailableError

SWITCH, NUMBER = "0|1", "[0-9]{1,15}"
_OPTIMISERS = ("SkipLayerNormFusion", "BiasGeluFusion", "MatMulAddFusion", "ConvActivationFusion")


def require(provider: str) -> None:
    """Load a provider, or raise `UnavailableError`."""
    if (obstacle := providers.obstacle(provider)) is not None:
        raise UnavailableError(obstacle)


def started(name: str, provider: str, isa: str = ANY_ISA, **details: Any) -> Target:
    """Describe a target once it has really run a model, or raise `UnavailableError`."""
    require(provider)
    compiles = details.get("compiles", False)
    plugin, hardware = (
        providers.plugin_version(provider),
        adapter(provider) if isa == ANY_ISA else "",
    )
    target = Target(
        name,
        Fingerprint(provider, isa, VERSION, plugin or "", hardware),
        # The nodes that back off may be integer kernels.
        features=frozenset({VNNI} if has_feature(VNNI) else ()),
        # Above the extended level, nodes that back off would be laid out for this host's CPU.
        build_level="ORT_DISABLE_ALL" if compiles else "ORT_ENABLE_EXTENDED",
        load_level="ORT_DISABLE_ALL",
        tunable_optimisers=() if compiles else _OPTIMISERS,
        **details,
    )
    try:
        support.try_out(target)
    except OrtError as error:
        raise UnavailableError(providers.cause_of(error)) from None
    return target
