"""Find the rules, optimisers and kernels that make a session wrong."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from graphkiln.backend import lowering
from graphkiln.backend.native.plans import Form
from graphkiln.backend.optimisers import allowance
from graphkiln.backend.recipe import EVERYTHING, NATIVE, WINOGRAD_TILES, Ingredient, Kind, Recipe
from graphkiln.ir import regions
from graphkiln.ort import optimisers
from graphkiln.report import Blame
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.verification.divergence import first_divergence


def blame(builder: CandidateBuilder, wrong: Candidate, portable: Path) -> dict[Ingredient, Blame]:
    """What a session of the graph at `portable`, or of its stages, must go without, and why."""
    reference, built, tensor = builder.reference, wrong.built, None
    if built and len(built.specs) == 1 and reference is not None and not reference.seeds:
        library = built.folder / name if (name := built.specs[0].library) else None
        with regions.expanded_file(built.graphs[0]) as graph:
            tensor = first_divergence(portable, graph, reference, builder.setup.work, library)
    guilty = [wrong.crashed] if wrong.crashed else _fewest(builder, wrong, portable)
    owners = dict.fromkeys((Kind.OPTIMISER, Kind.EVERYTHING), "onnxruntime")
    owners[Kind.DEVICE_KERNEL] = builder.setup.target.device
    return {
        each: Blame(
            rule=f"kernel for {each.name}" if each.kind == Kind.DEVICE_KERNEL else each.name,
            owner=owners.get(each.kind, "graphkiln"),
            tensor=tensor,
            reason=wrong.result.reason or "",
        )
        for each in guilty
    }


def _fewest(builder: CandidateBuilder, wrong: Candidate, portable: Path) -> list[Ingredient]:
    """A smallest set of ingredients without which the session is right."""
    # A budget changes no value, and meeting it would cost a search in each trial.
    builder = replace(builder, setup=replace(builder.setup, memory_budget=None, dump=False))

    def is_right_without(left_out: Collection[Ingredient]) -> bool:
        recipe = wrong.recipe.without(left_out)
        return bool(left_out) and not builder.attempt(wrong.sources, recipe).is_wrong

    # Its rounding adds up over all layers, so no single kernel would be the one to blame.
    if wrong.built and any(
        name.startswith(Form.CONVOLUTION) for name in wrong.built.kernels.by_name
    ):
        for each, tile in WINOGRAD_TILES.items():
            if tile < wrong.recipe.schedule.winograd and is_right_without([each]):
                return [each]
    suspects = _ours(wrong)
    # With one optimiser off, another may take its place, so the suspects are listed again.
    while not is_right_without(suspects):
        recipe = wrong.recipe.without(suspects)
        if not (new := _optimisers(builder, recipe, portable) or _device_kernels(builder, recipe)):
            return [EVERYTHING]
        suspects += new
    # The shortest run of suspects without which it is right ends in one that is guilty.
    guilty: list[Ingredient] = []
    while suspects and not is_right_without(guilty):
        low, high = 0, len(suspects)
        while high - low > 1:
            middle = (low + high) // 2
            is_right = is_right_without(guilty + suspects[:middle])
            low, high = (low, middle) if is_right else (middle, high)
        guilty.append(suspects[high - 1])
        suspects = suspects[: high - 1]
    return guilty


def _ours(wrong: Candidate) -> list[Ingredient]:
    """Our kernels and lowering rules. If the build failed, it is not known which were used."""
    built, recipe = wrong.built, wrong.recipe
    fired = {firing.rule for firing in built.trace.firings} if built else None
    groups = (rules for name, rules in lowering.GROUPS.items() if name in recipe.groups)
    rules = [r.name for rules in groups for r in rules if fired is None or r.name in fired]
    # Regions come first, since a session without kernels has none of them either.
    kernels = (
        [*[regions.REGION] * bool(built.kernels.regions), *built.kernels.by_name] if built else ()
    )
    return [
        *(Ingredient(Kind.NATIVE_KERNEL, name) for name in kernels),
        *[NATIVE] * recipe.native,
        *(Ingredient(Kind.RULE, name) for name in rules),
    ]


def _optimisers(builder: CandidateBuilder, recipe: Recipe, portable: Path) -> list[Ingredient]:
    """ONNX Runtime's optimisers that still change the graph, with all lowering off."""
    allowed = allowance(portable, builder.setup.work, for_any_cpu=True)
    spec = recipe.spec(builder.setup.target, portable.name, "ORT_ENABLE_ALL", allowed)
    found = optimisers.suspects(portable.parent, spec)
    return [Ingredient(Kind.OPTIMISER, n) for n in found if n not in recipe.disabled_optimisers]


def _device_kernels(builder: CandidateBuilder, recipe: Recipe) -> list[Ingredient]:
    """The operators that a device may still run. Control flow takes the most with it."""
    placer = builder.setup.placer
    origins = placer.origins.nodes.values() if placer else ()
    containers = {origin.parent.operator for origin in origins if origin.parent}
    operators = {origin.operator for origin in origins} - recipe.disabled_device_kernels
    ordered = sorted(operators, key=lambda operator: (operator in containers, operator))
    return [Ingredient(Kind.DEVICE_KERNEL, operator) for operator in ordered]
