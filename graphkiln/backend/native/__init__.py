"""The native back end: C of our own for a session's matmuls, attention, norms and fused loops.

support, selection    which nodes make each kernel
nests, matmuls, rows  each kind of kernel, in the loop IR (`loops`, `index`, `builder`)
tensors, elements     shapes and elements at run time, from `elementwise` and `movement`
printer, toolchain    the loop IR as C, and that with the library in `c/` as a shared library
substitution          custom operators in place of the nodes
"""
