"""Write the example model, a small digit classifier: python examples/digits.py digits.onnx"""

import sys

import onnx

from graphkiln.example import build

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    onnx.save(build(), sys.argv[1])
