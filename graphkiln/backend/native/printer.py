"""Print loop IR: as C, and as shorter text for people.

Only numbers, and names that this package made, reach the C. Nothing comes from the model's names.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln.backend.native import loops
from graphkiln.backend.native.builder import DeclinedError
from graphkiln.backend.native.index import Index, Type, Variable
from graphkiln.backend.native.loops import (
    Argument,
    Check,
    Function,
    Guard,
    Instruction,
    Literal,
    Loop,
    Run,
    Statement,
)

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "is_equal": "==", "is_unequal": "!="}
_COMPARISONS = {"equal": "==", "unequal": "!=", "less": "<", "at_most": "<="}

_OPERATIONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"as_bool({{0}} {sign} {{1}})" for name, sign in _COMPARISONS.items()},
    **{
        name: f"__builtin_elementwise_{name}({{0}})"
        for name in ("ceil", "floor", "roundeven", "sqrt")
    },
    "copy": "{0}",
    "negate": "-{0}",
    "not": "~{0}",
    "convert": "CONVERT({type}, {0})",
    "splat": "({type}){0}",
    "first_lane": "{0}[0]",
    "block": "block->{0}",
    "size": "{0}_shape[{1}]",
    "element": "{0}[{1}]",
    "is_natural": "{0} >= 0",
    "if_equal": "{0} == {1} ? {2} : {3}",
    "is_shape": "is_shape({count}, (const int64_t[]){{{all}}})",
    "all_lanes_if_positive": "{0} > 0 ? ALL_LANES : 0",
    "positive_lanes": "lanes_of(as_bool({0} > 0))",
    "lanes_between": "{0} & ~{1} & {2}",
    "holds_in": "(lanes_of({0}) & {1}) == {1}",
}
"""Any other operation is the function of that name in the vector layer."""

_PREFIXES = {Type.INDEX.value: "i", Type.FLAG.value: "f", Type.LANES.value: "m"}
_HEADERS = "library", "convolution", "narrow", "quantised", "recurrent", "reduced"
_PLACEHOLDER = "KERNEL_NAME"


@dataclass(frozen=True)
class Source:
    """One kernel as text. Equal kernels have one name, whatever nodes they are for."""

    name: str
    c: str
    loops: str
    types: tuple[int, ...]
    """ONNX's numbers for the element types of the inputs, and then of the outputs."""
    input_count: int


def print_kernel(
    kind: str, entry: list[Statement], inputs: list[int], outputs: list[int]
) -> Source:
    """Print a kernel with those element types."""
    loops.prune(entry)
    c = "\n".join(_kernel(entry))
    name = f"{kind}_{hashlib.sha256(f'{c}{inputs}{outputs}'.encode()).hexdigest()[:10]}"
    text = [f"kernel {name}", *_text(entry, 1)]
    for function in loops.functions(entry):
        text += [f"  function {function.name}", *_text(function.body, 2)]
    types = *inputs, *outputs
    return Source(name, c.replace(_PLACEHOLDER, name), "\n".join(text), types, len(inputs))


def print_library(sources: Sequence[Source]) -> str:
    """The C file of a library's kernels."""
    table = (
        f'    {{"{s.name}", {s.name}, {s.input_count}, {len(s.types) - s.input_count}, '
        f"(const int[]){{{', '.join(map(str, s.types))}}}}},"
        for s in sources
    )
    ending = "};", f"const int KERNEL_COUNT = {len(sources)};", ""
    kernels = (source.c + "\n" for source in sources)
    headers = (f'#include "{name}.h"' for name in _HEADERS)
    return "\n".join([*headers, "", *kernels, "const Kernel KERNELS[] = {", *table, *ending])


def _kernel(entry: list[Statement]) -> Iterator[str]:
    if shared := _frame(entry):
        yield "typedef struct {"
        yield from (f"    {each.type} {_operand(each)};" for each in shared)
        yield f"}} {_PLACEHOLDER}_frame;\n"
    for function in loops.functions(entry):
        used = sorted(loops.variables_of(function))
        frame = "const void *frame" if used else "const void *"
        yield f"static Error {_operand(function)}({frame}, const Block *block) {{"
        for each in used:
            name = _operand(each)
            yield f"    {each.type} {name} = ((const {_PLACEHOLDER}_frame *)frame)->{name};"
        yield from (*_c(function.body, 1), "    return NULL;", "}\n")
    yield f"static Error {_PLACEHOLDER}(Call *call) {{"
    yield from (*_c(entry, 1), "    return NULL;", "}")


def _operand(operand: Argument) -> str:
    match operand:
        case Variable(number, type):
            return f"{'t' if type.endswith('*') else _PREFIXES.get(type, 'v')}{number}"
        case Literal(text, type):
            return f"({type})({text})" if type.endswith("v") else text
        case Function(name):
            return f"{_PLACEHOLDER}_{name}"
        case bool():
            return str(operand).lower()
        case Index(terms=terms):
            if any(abs(scale) >= 2**63 for _, scale in terms):
                raise DeclinedError("its sizes do not fit into 64 bits")
            parts = (
                " * ".join([*map(_operand, monomial), *[str(scale)] * (scale != 1 or not monomial)])
                for monomial, scale in terms
            )
            text = " + ".join(parts) or "0"
            return f"({text})" if " " in text or "-" in text else text
    return float_text(operand)


def float_text(number: float) -> str:
    """A float32 as C reads it back exactly."""
    special = {"nan": "QUIET_NAN", "inf": "INF", "-inf": "-INF"}
    return special.get(str(number)) or f"{number:.8e}F"


def _c(body: list[Statement], depth: int) -> Iterator[str]:
    indent = "    " * depth
    for statement in body:
        match statement:
            case Instruction():
                yield from (indent + line for line in _instruction(statement))
            case Check(condition, error):
                yield f"{indent}if (!{_operand(condition)}) return {json.dumps(error)};"
            case Guard(condition, inner):
                yield f"{indent}if ({_operand(condition)}) {{"
                yield from (*_c(inner, depth + 1), f"{indent}}}")
            case Loop(variable, start, stop, inner, active):
                i, first, last = _operand(variable), _operand(start), _operand(stop)
                step = "LANES" if active else "1"
                yield f"{indent}for (int64_t {i} = {first}; {i} < {last}; {i} += {step}) {{"
                if active is not None and active in loops.prune(inner):
                    yield f"{indent}    lanes {_operand(active)} = first_lanes({last} - {i});"
                yield from (*_c(inner, depth + 1), f"{indent}}}")
            case Run(kernel, arguments):
                fields = [f".{name} = {_operand(each)}" for name, each in arguments.items()]
                if shared := _frame([statement]):
                    members = ", ".join(f".{name} = {name}" for name in map(_operand, shared))
                    fields.append(f".frame = &({_PLACEHOLDER}_frame){{{members}}}")
                yield f"{indent}TRY(run_{kernel.lower()}(call, &(({kernel}){{"
                yield from (f"{indent}    {each}," for each in fields)
                yield f"{indent}}})));"


def _frame(entry: list[Statement]) -> list[Variable]:
    """The entry's variables that its block functions use."""
    return sorted({v for each in loops.functions(entry) for v in loops.variables_of(each)})


def _instruction(instruction: Instruction) -> list[str]:
    operands, result = list(map(_operand, instruction.operands)), instruction.result
    name, type = ("", "") if result is None else (_operand(result), result.type)
    if instruction.operation == "input":
        number, rank = operands
        return [
            f"{type} {name};",
            f"int64_t {name}_shape[{rank} + 1];",
            f"TRY(get_input(call, {number}, {rank}, {name}_shape, (const void **)&{name}));",
        ]
    if instruction.operation == "output":
        number, *sizes = operands
        shape = f"{len(sizes)}, ((const int64_t[]){{{', '.join(sizes) or 0}}})"
        return [f"{type} {name};", f"TRY(get_output(call, {number}, {shape}, (void **)&{name}));"]
    template = _OPERATIONS.get(instruction.operation, f"{instruction.operation}({{all}})")
    value = template.format(*operands, type=type, all=", ".join(operands), count=len(operands))
    if result is None:
        return [f"{value};"]
    return [f"{name} = {value};" if instruction.is_update else f"{type} {name} = {value};"]


def _text(body: list[Statement], depth: int) -> Iterator[str]:
    def short(operand: Argument) -> str:
        if isinstance(operand, Literal | Function):
            return operand.text if isinstance(operand, Literal) else operand.name
        return _operand(operand)

    indent = "  " * depth
    for statement in body:
        match statement:
            case Instruction(operation, operands, result, is_update):
                call = f"{operation} {', '.join(map(short, operands))}"
                target = "" if result is None else f"{short(result)} {'<-' if is_update else '='} "
                yield indent + target + call
            case Check(condition, error):
                yield f"{indent}check {short(condition)}, {json.dumps(error)}"
            case Guard(condition, inner):
                yield from (f"{indent}if {short(condition)}", *_text(inner, depth + 1))
            case Loop(variable, start, stop, inner, active):
                lanes = f" by vectors, in lanes {short(active)}" if active else ""
                yield f"{indent}for {short(variable)} from {short(start)} to {short(stop)}{lanes}"
                yield from _text(inner, depth + 1)
            case Run(kernel, arguments):
                given = ", ".join(f"{name}={short(each)}" for name, each in arguments.items())
                yield f"{indent}run {kernel} {given}"
