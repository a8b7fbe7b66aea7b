"""Kernels for layers that are already quantised, with their arithmetic kept.

layers, windows          which nodes are such a matmul or convolution, in each of its spellings
operands                 what both read from a node
rivals                   the convolutions that ONNX Runtime does faster
regions                  the nodes between such convolutions
planning                 what each kernel takes besides
tables                   activations that are looked up
packing                  their weights, as the library reads them
kernels, window_kernels  the kernels in the loop IR
"""

from graphkiln.backend.native.quantised.planning import claim
from graphkiln.backend.native.quantised.regions import (
    find_region,
    last_dequantisers,
    share_dequantisers,
)

__all__ = ["claim", "find_region", "last_dequantisers", "share_dequantisers"]
