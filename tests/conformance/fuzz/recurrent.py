"""The fuzzer's LSTM and GRU layers."""

import numpy as np

from tests.conformance.fuzz.layers import weights


def now_and_then(seed):
    """The steps that the graph of this seed may take."""
    return [layer] * 2 if seed % 12 == 5 else []


def layer(g):
    """On inputs of its own, which are never empty: ONNX Runtime would abort the process."""
    operator, gates = g.choice((("LSTM", 4), ("GRU", 3)))
    direction = g.choice(("forward", "reverse", "bidirectional"))
    count, units, inputs = (
        1 + (direction == "bidirectional"),
        g.choice((1, 5, 16, 19)),
        g.choice((1, 3, 8)),
    )
    sizes = [(g.choice((1, 2, 5)), g.choice((1, 2, 3, 7))) for _ in g.feeds]

    def own(name):
        del g.arrays[name]
        return name

    def state():
        # A gate is exact only to a rounding error of 1, which a huge state would multiply.
        return own(g.given([g.data([count, batch, units]) for _, batch in sizes]))

    def lengths():
        return own(g.given([g.numbers.integers(0, t + 1, n).astype(np.int32) for t, n in sizes]))

    def matrices(depth):
        return weights(g, count * gates * units, depth).reshape(count, -1, depth)

    optional = [lambda: g.data([count, 2 * gates * units]), lengths, state]
    optional += [state, lambda: g.data([count, 3 * units])] * (operator == "LSTM")
    return g.add(
        operator,
        own(g.input([(*size, inputs) for size in sizes])),
        matrices(inputs),
        matrices(units),
        *(make() if g.chance(0.6) else "" for make in optional),
        hidden_size=units,
        direction=direction,
        clip=g.choice((None, None, 0.7, 30.0)),
        linear_before_reset=g.choice((0, 1)) if operator == "GRU" else None,
    )
