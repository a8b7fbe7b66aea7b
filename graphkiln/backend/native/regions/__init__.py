"""Regions: many nodes of a finished session graph as one call into the library.

joining     which nodes make each region, and the node that takes their place
operations  the plain operators that the library runs between kernels
program     a region's steps, with the slots of their tensors and when those are freed
`ir/regions.py` turns regions back into their nodes, and `c/region.h` runs them.
"""
