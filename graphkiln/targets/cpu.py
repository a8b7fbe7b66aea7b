"""The CPU: finished for this host's vector instructions, or generic."""

import math

from graphkiln.ort.session import VERSION
from graphkiln.runtime.host import ANY_ISA, VNNI, Fingerprint, has_feature, host_isa
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.targets.target import Target

_ALWAYS, _IF_TUNED = math.inf, 0
# Its kernel is slower than the Add and the LayerNormalization that it replaces.
_SLOW = "SkipLayerNormFusion"


def _groups(isa: str) -> dict[str, float]:
    groups: dict[str, float] = {}
    if isa in ("avx2", "avx512"):  # There ONNX Runtime lays convolutions out in blocks.
        is_wide = isa == "avx512"
        # A lifted Conv has few pieces to share out among threads.
        groups["matmuls"], groups["lifting"] = (2, 1) if is_wide else (_IF_TUNED, _IF_TUNED)
        groups["winograd"] = _IF_TUNED
        groups |= dict.fromkeys(("blocked", "upsampling", "large_winograd"), _ALWAYS)
    groups |= dict.fromkeys(("attention", "parallel"), _IF_TUNED)
    groups |= dict.fromkeys(
        ("long_attention", "lookup", "fused", "nan_guards", "rotary", "selections"), _ALWAYS
    )
    return groups


def _variant(isa: str, build_level: str, load_level: str) -> Target:
    has_vnni = isa != ANY_ISA and has_feature(VNNI)
    return Target(
        f"cpu:{isa}",
        Fingerprint(CPU_PROVIDER, isa, VERSION),
        build_level,
        load_level,
        precisions=("int8",),
        groups=_groups(isa),
        tunable_optimisers=(_SLOW, "NchwcTransformer", "BiasGeluFusion", "MatMulAddFusion"),
        slow_optimisers=frozenset({_SLOW}),
        features=frozenset({VNNI} if has_vnni else ()),
        # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow.
        largest_weight=127 if has_vnni or isa == "neon" else 63,
    )


def variants() -> list[Target]:
    """This host's variant, then the one that suits any CPU."""
    return [
        _variant(host_isa(), "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"),
        # Above the extended level, weights are laid out in blocks as wide as the CPU's vectors.
        _variant(ANY_ISA, "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"),
    ]
