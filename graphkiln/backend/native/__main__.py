"""Fill the kernel cache for every instruction set of this architecture, as an image does."""

import platform
from concurrent.futures import ThreadPoolExecutor

from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import print_library
from graphkiln.scratch import scratch_folder


def _fill(isa: toolchain.InstructionSet) -> None:
    with scratch_folder() as folder:
        toolchain.objects(isa, (), folder)
        # The first link for an architecture builds the stubs of its C library.
        toolchain.build_library(print_library([]), isa, folder)


if __name__ == "__main__":
    sets = toolchain.INSTRUCTION_SETS.values()
    with ThreadPoolExecutor() as pool:
        list(pool.map(_fill, (each for each in sets if each.machine == platform.machine())))
