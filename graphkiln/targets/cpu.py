"""The CPU: this host's own, any x86 server, or any CPU at all."""

import math
from dataclasses import replace

from graphkiln.ort.session import VERSION
from graphkiln.runtime.host import (
    ANY_ISA,
    AVX2,
    AVX512,
    BF16,
    NEON,
    VNNI,
    Fingerprint,
    has_feature,
    host_isa,
)
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.targets.target import Target

_ALWAYS, _IF_TUNED = math.inf, 0
# Its kernel is slower than the Add and the LayerNormalization that it replaces.
_SLOW = "SkipLayerNormFusion"
_FOR_BLOCKS = "blocked", "upsampling", "large_winograd"


def _groups(isa: str) -> dict[str, float]:
    groups: dict[str, float] = {}
    if isa in (AVX2, AVX512):  # There ONNX Runtime lays convolutions out in blocks.
        is_wide = isa == AVX512
        # A lifted Conv has few pieces to share out among threads.
        groups["matmuls"], groups["lifting"] = (2, 1) if is_wide else (_IF_TUNED, _IF_TUNED)
        groups["winograd"] = _IF_TUNED
        groups |= dict.fromkeys(_FOR_BLOCKS, _ALWAYS)
    groups |= dict.fromkeys(("attention", "parallel"), _IF_TUNED)
    groups |= dict.fromkeys(
        ("long_attention", "lookup", "fused", "nan_guards", "rotary", "selections"), _ALWAYS
    )
    return groups


def _variant(isa: str) -> Target:
    is_own = isa == host_isa()
    features = frozenset(filter(has_feature, (VNNI, BF16) if is_own else ()))
    return Target(
        f"cpu:{isa}",
        Fingerprint(CPU_PROVIDER, isa, VERSION),
        # Above the extended level, weights are laid out in blocks as wide as this CPU's vectors.
        build_level="ORT_ENABLE_ALL" if is_own else "ORT_ENABLE_EXTENDED",
        load_level="ORT_DISABLE_ALL" if is_own else "ORT_ENABLE_ALL",
        precisions=("int16", *["bf16"] * (BF16 in features), "int8", "int4"),
        groups=_groups(isa),
        instruction_sets=(isa,),
        other_isas=(AVX512,) if isa == AVX2 else (),
        tunable_optimisers=(_SLOW, "NchwcTransformer", "BiasGeluFusion", "MatMulAddFusion"),
        slow_optimisers=frozenset({_SLOW}),
        features=features,
        # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow.
        largest_weight=127 if VNNI in features or isa == NEON else 63,
    )


def variants() -> list[Target]:
    """This host's variant first, and the one that suits any CPU last.

    A session is verified by running it, so `cpu:avx2` takes a host that has those instructions.
    """
    own = host_isa()
    generic = replace(
        _variant(ANY_ISA),
        instruction_sets=tuple(dict.fromkeys((own, AVX512, AVX2, NEON))),
        groups_with_native=frozenset(_FOR_BLOCKS),
    )
    if own != AVX512:
        return [_variant(own), generic]
    # It is built in another way than on a host whose own variant it is.
    return [_variant(own), replace(_variant(AVX2), features=frozenset({AVX512})), generic]
