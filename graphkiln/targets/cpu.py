"""The CPU: finished for this host's vector instructions, or generic."""

import functools
import os
from dataclasses import replace

from graphkiln.backend.recipe import Recipe, choices
from graphkiln.runtime.host import ANY_ISA, VNNI, Fingerprint, has_feature, host_isa
from graphkiln.runtime.providers import CPU_PROVIDER
from graphkiln.targets.target import Target

_ON_ANY_CPU = ("long_attention", "lookup", "fused", "nan_guards", "rotary")
_ON_BLOCKS = ("blocked", "upsampling", "large_winograd")
# The most threads on which each is known to gain. A lifted Conv has few pieces to share out.
_ON_FEW_THREADS = {"matmuls": 2, "lifting": 1}
# Its kernel is slower than the Add and the LayerNormalization that it replaces.
_SLOW = "SkipLayerNormFusion"
_OPTIMISERS = (_SLOW, "NchwcTransformer", "BiasGeluFusion", "MatMulAddFusion")


def _has_blocks(isa: str) -> bool:
    return isa in ("avx2", "avx512")


def _recipe(isa: str, threads: int | None) -> Recipe:
    groups = [*_ON_ANY_CPU, *(_ON_BLOCKS if _has_blocks(isa) else ())]
    if isa == "avx512":
        groups += [
            name
            for name, most in _ON_FEW_THREADS.items()
            if (threads or os.cpu_count() or 1) <= most
        ]
    return Recipe(frozenset(groups), frozenset({_SLOW}))


def variants() -> list[Target]:
    """This host's variant, then the one that suits any CPU."""
    import onnxruntime

    def variant(isa: str, build_level: str, load_level: str) -> Target:
        fingerprint = Fingerprint(CPU_PROVIDER, isa, onnxruntime.__version__)
        groups = [*_ON_FEW_THREADS, "winograd", *_ON_BLOCKS] if _has_blocks(isa) else []
        switches = tuple(choices([*groups, "attention", "parallel", *_ON_ANY_CPU], _OPTIMISERS))
        recipe = functools.partial(_recipe, isa)
        levels = build_level, load_level
        target = Target(f"cpu:{isa}", fingerprint, *levels, recipe, switches, ("int8",))
        if isa != ANY_ISA and has_feature(VNNI):
            return replace(target, int8_needs=(VNNI,))
        # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow.
        return target if isa == "neon" else replace(target, largest_weight=63)

    return [
        variant(host_isa(), "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"),
        # Above the extended level, weights are laid out in blocks as wide as the CPU's vectors.
        variant(ANY_ISA, "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"),
    ]
