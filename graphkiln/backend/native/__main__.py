"""Fill the kernel cache for every instruction set of this architecture, as an image does."""

import platform
import tempfile
from pathlib import Path

from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import print_library

if __name__ == "__main__":
    for isa in toolchain.INSTRUCTION_SETS.values():
        if isa.machine == platform.machine():
            with tempfile.TemporaryDirectory() as folder:
                toolchain.build_library(print_library([]), isa, Path(folder))
