"""Recognise a decoder with a KV cache: a model whose outputs are the next step's inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphkiln.ir import walk

_PAST, _PRESENT = (
    re.compile(rf"{w}(?:_key_values?)?(.*)", re.IGNORECASE) for w in ("past", "present")
)
_TOKENS = re.compile(r"(input|token)s?(_ids|_embeds)?$", re.IGNORECASE)
_ABOUT_TOKENS = re.compile("mask|position|type|len", re.IGNORECASE)


@dataclass(frozen=True)
class Decoder:
    """The inputs that change from step to step, by name."""

    tokens: str
    """The new positions are along its second axis."""
    caches: Mapping[str, str]
    """The output that each is given next."""
    lengths: Mapping[str, int]
    """The axis along which a cache grows. One for an encoder's states has none."""
    switch: str | None
    """That of a merged decoder, which is true if there is a cache to use."""
    takes_prompt: bool
    """False for one that takes exactly one token at a time."""

    @classmethod
    def of(cls, graph: ir.Graph) -> "Decoder | None":
        """None unless some cache grows, and there are tokens."""
        inputs = {v.name or "": v for v in graph.inputs if not v.is_initializer() and v.shape}
        presents = {m[1]: m[0] for v in graph.outputs if (m := _PRESENT.fullmatch(v.name or ""))}
        caches = {}
        for name, value in inputs.items():
            if (past := _PAST.fullmatch(name)) and past[1] in presents:
                caches[name] = presents[past[1]]
            elif (join := _join(value)) is not None and join.outputs[0] in graph.outputs:
                caches[name] = join.outputs[0].name or ""
        lengths = {n: axis for n in caches if (axis := _length_axis(inputs[n])) is not None}
        tokens = _tokens({name: value for name, value in inputs.items() if name not in caches})
        if not lengths or tokens is None:
            return None
        # Other models extend an input too, but theirs are no tokens.
        if not (any(map(_PAST.match, caches)) or _is_integer(inputs[tokens]) or "embeds" in tokens):
            return None
        switches = (n for n, v in inputs.items() if v.dtype == ir.DataType.BOOL and v.shape == [1])
        return cls(tokens, caches, lengths, next(switches, None), _is_dynamic(inputs[tokens], 1))


def _tokens(inputs: Mapping[str, ir.Value]) -> str | None:
    """The input that is called so; or else the only matrix of integers that may be."""
    lists = [n for n, v in inputs.items() if _is_dynamic(v, 1) or list(v.shape or ())[1:2] == [1]]
    ids = [name for name in lists if _is_integer(inputs[name]) and not _ABOUT_TOKENS.search(name)]
    return next(filter(_TOKENS.search, lists), ids[0] if len(ids) == 1 else None)


def _is_integer(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT32, ir.DataType.INT64)


def _join(cache: ir.Value) -> ir.Node | None:
    joins = (n for n in walk.consumers(cache) if n.op_type == "Concat" and n.inputs[0] is cache)
    return next(joins, None)


def _length_axis(cache: ir.Value) -> int | None:
    """That of its Concat. A fused operator has none, and then the axes' names have to tell."""
    sizes = list(cache.shape or ())
    if (join := _join(cache)) is not None:
        axis = join.attributes.get_int("axis", 0) % len(sizes)
        return axis if axis and _is_dynamic(cache, axis) else None
    return next((axis for axis, size in enumerate(sizes) if "past" in str(size).lower()), None)


def _is_dynamic(value: ir.Value, axis: int) -> bool:
    sizes = list(value.shape or ())
    return axis < len(sizes) and not isinstance(sizes[axis], int)
