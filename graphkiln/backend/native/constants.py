"""The constants that kernels bring into a graph, such as packed weights."""

from collections.abc import Callable, Hashable

import onnx_ir as ir

from graphkiln.ir.names import Names
from graphkiln.ir.tensors import Array, Scratch


class Constants:
    """Those of one model. Kernels that ask for the same key share one."""

    def __init__(self, names: Names, scratch: Scratch) -> None:
        self.names, self._scratch = names, scratch
        self._made: dict[Hashable, ir.Value] = {}

    def get(self, key: Hashable, make: Callable[[], Array]) -> ir.Value:
        """The constant for `key`. It enters the graph with the first kernel that reads it."""
        if key not in self._made:
            tensor = self._scratch.tensor(make())
            self._made[key] = ir.Value(name=self.names.fresh("packed"), const_value=tensor)
        return self._made[key]
