"""Which of ONNX Runtime's optimisers may run on a graph. All that are not listed here are off.

One is listed only if it gains speed that our own rules do not. Its guard looks for a place in the
graph where it would go wrong, also in what the optimisers before it make. An optimiser cannot be
kept from single nodes, so one such place switches it off for the whole graph.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from graphkiln.backend.optimisers import (
    activations,
    convolutions,
    folding,
    matmuls,
    norms,
    quantised,
    saturation,
)
from graphkiln.backend.optimisers.subject import Subject
from graphkiln.errors import GraphkilnError
from graphkiln.ort.session import VERSION
from graphkiln.runtime.host import VNNI
from graphkiln.runtime.manifest import UNSIGNED_WEIGHTS

Guard = Callable[[Subject], bool]
"""Whether an optimiser is sound for the graph."""

ALLOWED: dict[str, Guard] = {
    "ConstantFolding": folding.may_fold,
    "FuseFp16InitializerToFp32NodeTransformer": folding.may_widen_weights,
    "ConvActivationFusion": convolutions.may_fuse_activations,
    "ConvAddActivationFusion": convolutions.may_fuse_sums,
    "NchwcTransformer": convolutions.may_block_channels,
    "GemmActivationFusion": matmuls.may_fuse_activations,
    "MatMulAddFusion": matmuls.may_fuse_biases,
    "MatMulScaleFusion": matmuls.may_fuse_scales,
    "MatmulTransposeFusion": matmuls.may_fuse_transposes,
    "BiasGeluFusion": activations.may_fuse_gelu_biases,
    "FastGeluFusion": activations.may_fuse_tanh_gelus,
    "GeluFusionL1": activations.may_fuse_gelus,
    "GeluFusionL2": activations.may_fuse_gelus,
    "QuickGeluFusion": activations.may_fuse_swishes,
    "LayerNormFusionL1": norms.may_fuse_layer_norms,
    "LayerNormFusionL2": norms.may_fuse_layer_norms,
    "SimplifiedLayerNormFusion": norms.may_fuse_rms_norms,
    "SkipLayerNormFusion": norms.may_fuse_residuals,
    "Avx2WeightS8ToU8Transformer": saturation.may_make_weights_unsigned,
    "ClipQuantRewrite": quantised.may_drop_clamps,
    "DynamicQuantizeMatMulFusion": quantised.may_fuse_dynamic_quantisation,
    "MatMulIntegerToFloatFusion": quantised.may_fuse_rescaling,
    "NhwcTransformer": quantised.has_integer_convolutions,
    "QDQFinalCleanupTransformer": quantised.may_move_grids,
    "QDQPropagationTransformer": quantised.may_move_grids,
    "QDQS8ToU8Transformer": quantised.may_make_unsigned,
    "QDQSelectorActionTransformer": quantised.may_use_integer_kernels,
    "ReluQuantRewrite": quantised.may_drop_clamps,
    "WeightBiasQuantization": quantised.may_quantise_biases,
}

BEFORE_1_32: dict[str, Guard] = {
    # The kernel takes a variance for a difference of squares, which gives NaN on an even row.
    "LayerNormFusionL1": lambda _: False,
    "LayerNormFusionL2": lambda _: False,
    "MatMulScaleFusion": matmuls.sums_are_never_empty,
    "MatmulTransposeFusion": matmuls.sums_are_never_empty,
    "NhwcTransformer": quantised.resizes_list_all_axes,
    "QDQSelectorActionTransformer": quantised.suit_older_kernels,
}
"""Further guards, against the faults of older versions."""

# By default, a MatMul with quantised weights would have its other operand rounded to 8 bits too.
_FLOAT_ACTIVATIONS = {"session.qdq_matmulnbits_accuracy_level": "1"}
_VERSION = tuple(map(int, VERSION.split(".")[:2]))
_INTEGER_KERNELS = "QDQSelectorActionTransformer"


@dataclass(frozen=True)
class Allowance:
    """What ONNX Runtime may do to one graph, and on what terms. By default that is nothing."""

    optimisers: frozenset[str] = frozenset()
    config: Mapping[str, str] = field(default_factory=dict)
    needs: frozenset[str] = frozenset()
    """Features of the CPU without which the results are off."""
    with_vnni: frozenset[str] = frozenset()
    """Further optimisers, for the CPUs whose integer kernels do not saturate."""
    may_reuse: bool = True
    """Whether a tensor may be given the buffer of an earlier one whose axes have the same names."""


NOTHING = Allowance()


def allowance(graph: Path, work: Path, *, for_any_cpu: bool) -> Allowance:
    """What is sound for the model at `graph`, which is optimised on this host or on any."""
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        try:
            subject = Subject(graph, Path(scratch))
        except GraphkilnError:  # Its functions cannot be inlined, so the guards cannot see it.
            return NOTHING
        names = {name for name, guard in ALLOWED.items() if guard(subject)}
        # What suits any CPU must suit any version too.
        if for_any_cpu or _VERSION < (1, 32):
            names -= {name for name, guard in BEFORE_1_32.items() if not guard(subject)}
        config = dict(_FLOAT_ACTIVATIONS) if subject.nodes("DequantizeLinear") else {}
        remedy = saturation.remedy(subject, for_any_cpu=for_any_cpu)
    config |= {UNSIGNED_WEIGHTS: "1"} if remedy.makes_weights_unsigned else {}
    needs = frozenset({VNNI} if remedy.needs_vnni else ())
    with_vnni = frozenset(() if remedy.may_fuse else names & {_INTEGER_KERNELS})
    return Allowance(
        frozenset(names - with_vnni), config, needs, with_vnni, not subject.shared_names
    )
