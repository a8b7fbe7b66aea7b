"""Turn a list of the optimisers that may run into the list of all others.

ONNX Runtime takes only the latter, and no API names its optimisers. They are known here for the
versions that were examined. Any other version is asked in a child process: it logs their names from
native code to standard error, and redirecting ours would swallow the output of other threads.
"""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

EXAMINED = tuple(f"1.{minor}." for minor in range(24, 33))

GROUPS = {
    "Level1_RuleBasedTransformer": (),
    "Level2_RuleBasedTransformer": ("ClipQuantRewrite", "GemmTransposeFusion", "ReluQuantRewrite"),
}
"""Small rules are logged only as their group. Those of a group that may run are listed."""

KNOWN = frozenset(
    {*GROUPS, *(rule for rules in GROUPS.values() for rule in rules)}
    | {"AttentionFusion", "Avx2WeightS8ToU8Transformer", "BiasDropoutFusion", "BiasGeluFusion"}
    | {"BiasSkipLayerNormFusion", "BiasSoftmaxFusion", "CommonSubexpressionElimination"}
    | {"ConstantFolding", "ConstantSharing", "ConvActivationFusion", "ConvAddActivationFusion"}
    | {"DoubleQDQPairsRemover", "DynamicQuantizeMatMulFusion", "EmbedLayerNormFusion"}
    | {"FastGeluFusion", "FreeDimensionOverrideTransformer"}
    | {"FuseFp16InitializerToFp32NodeTransformer", "GatherSliceToSplitFusion"}
    | {"GatherToSliceFusion", "GeluFusionL1", "GeluFusionL2", "GemmActivationFusion"}
    | {"GroupQueryAttentionFusion", "GroupQueryAttentionPreNormFusion", "LayerNormFusionL1"}
    | {"LayerNormFusionL2", "MatMulActivationFusion", "MatMulAddFusion"}
    | {"MatMulIntegerToFloatFusion", "MatMulNBitsFusion", "MatMulNBitsMlpFusion"}
    | {"MatMulNBitsQkvFusion", "MatMulScaleFusion", "MatmulTransposeFusion", "NchwcTransformer"}
    | {"NhwcTransformer", "QDQFinalCleanupTransformer", "QDQPropagationTransformer"}
    | {"QDQS8ToU8Transformer", "QDQSelectorActionTransformer", "QuickGeluFusion", "ReshapeFusion"}
    | {"SimplifiedLayerNormFusion", "SkipLayerNormFusion", "SliceConcatToSpaceToDepthFusion"}
    | {"SwiGluFusion", "TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"}
    | {"WeightBiasQuantization", "WhereDummyDq"}
)
"""All optimisers of the examined versions."""

# These are logged like optimisers, but run at every level, since kernels depend on them.
_REQUIRED = frozenset(
    {"CastFloat16Transformer", "EnsureUniqueDQForNodeUnit", "MemcpyTransformer"}
    | {"RemoveDuplicateCastTransformer"}
)
_LOGGED = re.compile(r"GraphTransformer (\S+) modified: (\d)")
# `y = Relu(x)` on floats, at opset 13.
_TRIAL = bytes.fromhex(
    "08083a270a0c0a0178120179220452656c751201675a090a017812040a02080162090a017912040a0208014202100d"
)


def others(allowed: Collection[str]) -> list[str]:
    """What to switch off in an examined version, so that only `allowed` run."""
    groups = {group for group, rules in GROUPS.items() if set(rules) & set(allowed)}
    return sorted(KNOWN - groups - set(allowed))


def unexamined(version: str) -> frozenset[str] | None:
    """What else to switch off in this `version`. None if it does not tell what it has."""
    return frozenset() if version.startswith(EXAMINED) else _discovered()


@functools.cache
def _discovered() -> frozenset[str] | None:
    names = {name for name, _ in logged(__name__)[0]}
    # A group may have gained rules, which cannot be named.
    return frozenset(names - KNOWN - _REQUIRED | GROUPS.keys()) if names & KNOWN else None


def logged(module: str, arguments: Sequence[str] = ()) -> tuple[list[tuple[str, bool]], bool]:
    """Run `module`: each optimiser that it logs, whether that changed the graph, and success."""
    paths = str(Path(__file__).parents[2]), *sys.path
    settings = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, *arguments],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError:  # Python is embedded in another program.
        return [], False
    # On Windows the log has two bytes for each character.
    found = _LOGGED.findall(child.stderr.replace(b"\0", b"").decode(errors="replace"))
    return [(name, modified == "1") for name, modified in found], not child.returncode


if __name__ == "__main__":
    import onnxruntime as ort

    ort.set_default_logger_severity(1)
    _options = ort.SessionOptions()
    _options.log_severity_level, _options.intra_op_num_threads = 1, 1
    ort.InferenceSession(_TRIAL, _options, providers=["CPUExecutionProvider"])
