"""The CPU: finished for this host's vector instructions, or generic."""

from graphkiln.runtime.host import ANY_ISA, CPU_PROVIDER, Fingerprint, host_isa
from graphkiln.targets.target import Target


def variants() -> list[Target]:
    """This host's variant, then the one that suits any CPU."""
    import onnxruntime

    def variant(isa: str, build_level: str, load_level: str) -> Target:
        fingerprint = Fingerprint(CPU_PROVIDER, isa, onnxruntime.__version__)
        return Target(f"cpu:{isa}", fingerprint, build_level, load_level)

    return [
        variant(host_isa(), "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"),
        # Above the extended level, weights are laid out in blocks as wide as the CPU's vectors.
        variant(ANY_ISA, "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"),
    ]
