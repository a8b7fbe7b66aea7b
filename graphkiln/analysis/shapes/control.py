"""Transfer functions for If, Loop and Scan."""

from collections.abc import Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import Fact, declared_type, join
from graphkiln.analysis.shapes.facts import Facts
from graphkiln.analysis.shapes.site import Site, Undecided, from_front, transfer

# Each try infers the body again, so the work grows as a power of the nesting.
_MAX_TRIES = 3
_MAX_DEPTH = 3


@transfer("If")
def _if(site: Site) -> list[Fact]:
    branches = [site.attribute("then_branch"), site.attribute("else_branch")]
    for branch in branches:
        site.facts.infer_graph(branch)
    return [
        join([site.facts.of(a), site.facts.of(b)], output)
        for a, b, output in zip(*(b.outputs for b in branches), site.node.outputs, strict=True)
    ]


@transfer("Loop")
def _loop(site: Site) -> list[Fact]:
    body = site.attribute("body")
    counter, condition = body.inputs[:2]
    site.facts.assume({counter: _counter(counter)})
    # The condition is carried like the other values, but is no output of the Loop.
    initial = _counter(condition), *site.inputs[2:]
    facts = _carry(site, body, initial, body.inputs[1:], [condition, *site.node.outputs])
    if runs_at_least_once(site.node, site.facts):
        outputs = zip(
            body.outputs[len(initial) :], site.node.outputs[len(initial) - 1 :], strict=False
        )
        facts[len(initial) :] = (
            _stacked(site.facts.of(each), output, 0) for each, output in outputs
        )
    return facts[1:]


def runs_at_least_once(loop: ir.Node, facts: Facts) -> bool:
    """Whether a Loop does. If not, ONNX Runtime guesses the shapes of what it stacks."""
    contents = (facts.of(value).content for value in loop.inputs[:2] if value is not None)
    return all(each and isinstance(each[0], int) and each[0] > 0 for each in contents)


def _stacked(part: Fact, whole: ir.Value, axis: int) -> Fact:
    """What holds for the results of all iterations. A size of the body's means nothing outside."""
    if part.shape is None:
        return Fact(part.dtype)
    sizes: list[Dim | None] = list(part.shape)
    sizes.insert(from_front(axis, len(sizes) + 1), None)
    shape = (s if isinstance(s, int) else dims.atom("axis", whole, n) for n, s in enumerate(sizes))
    return Fact(part.dtype, tuple(shape))


@transfer("Scan")
def _scan(site: Site) -> list[Fact]:
    if site.facts.opset.version < 9:
        raise Undecided
    body, count = site.attribute("body"), site.attribute("num_scan_inputs")
    states = len(site.inputs) - count
    axes = site.attribute("scan_input_axes") or [0] * count
    for value, fact, axis in zip(body.inputs[states:], site.inputs[states:], axes, strict=True):
        shape = fact.shape
        if shape is not None:
            axis = from_front(axis, len(shape))
            shape = shape[:axis] + shape[axis + 1 :]
        site.facts.assume({value: Fact(fact.dtype, shape)})
    facts = _carry(site, body, site.inputs[:states], body.inputs[:states], site.node.outputs)
    results, outputs = body.outputs[states:], site.node.outputs[states:]
    axes = site.attribute("scan_output_axes") or [0] * len(results)
    return [*facts[:states], *map(_stacked, map(site.facts.of, results), outputs, axes)]


def _counter(value: ir.Value) -> Fact:
    """A Loop's iteration number or first condition: scalars only if they are declared so."""
    is_scalar = value.shape is not None and len(value.shape) == 0
    return declared_type(value)._replace(shape=() if is_scalar else None)


def _carry(
    site: Site,
    body: ir.Graph,
    initial: Sequence[Fact],
    formals: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
) -> list[Fact]:
    """Find what holds of the carried values in every iteration: assume, infer, weaken, repeat."""
    facts, results = site.facts, body.outputs
    assumed = [fact._replace(content=None) for fact in initial]
    tries = _MAX_TRIES if facts.loop_depth < _MAX_DEPTH else 0
    facts.loop_depth += 1
    try:
        for attempt in range(tries + 1):
            if attempt == tries:
                assumed = [Fact(fact.dtype, is_tensor=fact.is_tensor) for fact in initial]
            facts.assume(dict(zip(formals, assumed, strict=True)))
            facts.infer_graph(body)
            weakened = [
                join([fact, facts.of(result)._replace(dtype=fact.dtype, content=None)], formal)
                for fact, result, formal in zip(assumed, results, formals, strict=False)
            ]
            if weakened == assumed:
                break
            assumed = weakened
    finally:
        facts.loop_depth -= 1
    # A size that changes inside the loop gets a new atom outside it.
    carried = [
        join([start._replace(content=None), steady], output)
        for start, steady, output in zip(initial, assumed, outputs, strict=False)
    ]
    return carried + [Fact(facts.of(result).dtype) for result in results[len(initial) :]]
