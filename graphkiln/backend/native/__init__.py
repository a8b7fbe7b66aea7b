"""The native back end: C of our own for a session's layers and for what lies between them.

support, selection    which nodes make each kernel, in `plans`
images, layouts       the same for convolutions, and which tensors have their channels last
convolutions, pixels  their kernels, with `windows`, `filters`, `winograd` and `resampling`
quantised, recurrent  the plans and kernels of quantised layers, and of LSTM and GRU
nests, matmuls, rows  each kind of kernel, in the loop IR (`loops`, `index`, `builder`)
tensors, elements     shapes and elements at run time, from `elementwise` and `movement`
printer, toolchain    the loop IR as C, and that with the library in `c/` as a shared library
substitution, bodies  custom operators in place of the nodes, in each graph of a model
regions/              runs of those and of the nodes between them, each as one operator
"""
