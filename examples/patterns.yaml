# An accelerator with two instructions, for the network of digits.py. The first listed goes first.
patterns:
  - name: npu.conv_block
    nodes:
      weights: {constant: true, dtype: float32}
      conv: {op: Conv, inputs: [x, weights], attributes: {group: 1, strides: [1, 1]}}
      norm: {op: BatchNormalization, inputs: [conv], optional: true}
      relu: {op: Relu, inputs: [norm]}

  - name: npu.dense
    nodes:
      weights: {constant: true, shape: [null, outputs]}
      bias: {constant: true, shape: [outputs]}
      product: {op: MatMul, inputs: [x, weights]}
      sum: {op: Add, inputs: [product, bias]}
      relu: {op: Relu, inputs: [sum], optional: true}
