"""The steps that build sessions: one that is right, then a faster one, then the portable one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.backend.build import Setup, as_they_are, portable_spec
from graphkiln.backend.native import toolchain
from graphkiln.backend.placement import pins
from graphkiln.backend.placement.origins import Origins
from graphkiln.backend.placement.placer import Placer
from graphkiln.backend.recipe import NATIVE, Recipe
from graphkiln.driver.context import Context
from graphkiln.driver.loading import open_model
from graphkiln.driver.progress import Progress
from graphkiln.driver.racing import original_file
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.load import load
from graphkiln.ort import kernels
from graphkiln.report import UNVERIFIED, Native, Verification
from graphkiln.runtime.manifest import PORTABLE, SegmentSpec, SessionSpec
from graphkiln.search import bisection
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.tuning.search import Tuner
from graphkiln.targets.target import CPU

_MAX_BUILDS = 8


class _MissingOperator(Exception):
    """No session can be built, since the model has a custom operator."""


def set_up(c: Context) -> None:
    """Resolve the pins against the portable graph, and make the candidate builder."""
    options, placer = c.options, None
    if c.target.device != CPU or options.place:
        origins, pinned = Origins(load(c.portable, c.work)), {}
        if options.place:
            original = open_model(c).model.graph
            pinned = pins.resolve(options.place, origins, original, c.report.warnings)
        if c.target.device != CPU:
            placer = Placer(c.target, c.work, origins, pinned)
    setup = Setup(c.target, c.work, c.workload, placer, options.memory_budget, options.dump_ir)
    c.builder = CandidateBuilder(setup, c.interface, c.reference, options.max_error)


def build_right(
    c: Context,
    builder: CandidateBuilder,
    sources: Sequence[Path],
    recipe: Recipe,
    progress: Progress | None = None,
) -> Candidate:
    """Build and check; while the result is wrong, find what is to blame and go without it.

    `progress` times each build and each check, for a caller that is no phase itself.
    """
    progress = progress or Progress()
    for _ in range(_MAX_BUILDS):
        with progress.phase("build session"):
            candidate = builder.build(sources, recipe)
        with progress.phase("verify session"):
            candidate = builder.check(candidate)
        if candidate.refusal is not None:
            raise candidate.refusal
        if not candidate.is_wrong:
            return _nearest_to_budget(c, builder, candidate, progress)
        if recipe.is_approximate:  # Only stages get here with any: the search checked the whole.
            c.report.warnings.append(f"the stages keep their precision: {candidate.result.reason}")
            recipe = replace(recipe, precision=(), formats=None, inexact=False, needs=frozenset())
            continue
        if (missing := kernels.missing_operator(c.portable, c.model.name)) is not None:
            raise _MissingOperator(missing)
        if not recipe.optimise:
            break
        with c.progress.phase("blame"):
            guilty = bisection.blame(builder, candidate, c.portable)
        c.blamed |= guilty.keys()
        c.report.blamed += guilty.values()
        recipe = recipe.without(guilty)
    code = Code.VERIFICATION_FAILED if candidate.built else Code.COMPILE_FAILED
    subject = "the session is" if len(sources) == 1 else "the stages are"
    raise GraphkilnError(code, f"{subject} wrong even unoptimised: {candidate.result.reason}")


def _nearest_to_budget(
    c: Context, builder: CandidateBuilder, right: Candidate, progress: Progress
) -> Candidate:
    """A fused kernel needs all of its inputs at once, where single nodes take them in turn."""
    if not (right.artifact.kernels.by_name and (lowest := right.artifact.lowest_budget)):
        return right
    plain = build_right(c, builder, right.sources, right.recipe.without([NATIVE]), progress)
    if (plain.artifact.lowest_budget or 0) >= lowest:
        return right
    reason, is_whole = f"with them the lowest budget is {lowest} bytes", len(right.sources) == 1
    subject = "the session has" if is_whole else "the stages have"
    c.report.warnings.append(f"{subject} no native kernels: {reason}")
    if is_whole:
        c.report.native = Native(reason=reason)
    return plain


def _surest(c: Context, right: Candidate) -> Candidate:
    """A model may amplify the last digits of our kernels until no test can judge them."""
    is_open = right.result.verdict == UNVERIFIED and c.report.verification.get("graph")
    if not (is_open and right.artifact.kernels.by_name):
        return right
    plain = build_right(c, c.builder, right.sources, right.recipe.without([NATIVE]), c.progress)
    if plain.objection is not None:
        return right
    c.report.native = Native(reason=f"with them it cannot be verified: {right.result.reason}")
    c.report.warnings.append(f"the session has no native kernels: {c.report.native.reason}")
    return plain


def _is_native(c: Context) -> bool:
    """Whether to generate kernels. If not, the report says why."""
    if c.target.device != CPU:
        return False
    reason = None
    if not c.options.native:
        reason = "they are switched off"
    else:
        try:
            toolchain.for_host(c.target.instruction_sets[0])
        except toolchain.ToolchainError as error:
            reason = str(error)
            c.report.warnings.append(f"the session has no native kernels: {reason}")
    c.report.native = Native(reason=reason)
    return reason is None


def build(c: Context) -> None:
    """Build the usual session. A model with a custom operator is left with its portable graph."""
    options = c.options
    recipe = Recipe.usual(c.target, options.threads, options.skip)
    if _is_native(c):
        recipe = replace(recipe, native=True, groups=recipe.groups | c.target.groups_with_native)
    try:
        c.adopt(_surest(c, build_right(c, c.builder, [c.portable], recipe, c.progress)))
    except _MissingOperator as missing:
        if c.builder.setup.placer or options.segments or options.memory_budget:
            message = f"{c.model.name}: these options need a session, but {missing}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message) from None
        c.report.warnings.append(f"the bundle has only the portable graph: {missing}")
        c.record_check("session", Verification(verdict=UNVERIFIED, reason=str(missing)))


def tune(c: Context) -> None:
    """Race other recipes against the usual one."""
    if c.reference is None or c.best is None or not c.best.result:
        c.report.warnings.append("nothing was tuned: only verified sessions may race")
        return
    original = original_file(c)
    feeds = c.reference.raced_feeds(range(c.reference.samples or len(c.reference.feeds)))
    tuner = Tuner(c.builder, c.best, original=original, feeds=feeds, blamed=c.blamed, timer=c.timer)
    repeated = c.earlier_tuning and tuner.repeat(c.earlier_tuning)
    c.report.tuning = repeated or tuner.run(c.options.tune_seconds)
    c.adopt(tuner.best)


def choose_portable_options(c: Context) -> None:
    """Say how to open the portable graph on any CPU. For a CPU target, verify that as well."""
    usual = Recipe.usual(c.target, c.options.threads)
    recipe = Recipe(usual.threads, disabled_optimisers=usual.disabled_optimisers).without(c.blamed)

    def spec(file: str) -> SessionSpec:
        return portable_spec(c.builder.setup, c.portable_folder / file, file, recipe)

    if c.best is not None and c.target.device == CPU:
        builder, stages = replace(c.builder, make=as_they_are), c.report.stage_files
        if len(stages) > 1:
            files = [c.portable_folder / stage.file for stage in stages]
            recipe = build_right(c, builder, files, recipe).recipe
            c.portable_segments = [
                SegmentSpec(spec(s.file), CPU, s.depends_on, s.inputs, s.outputs) for s in stages
            ]
        whole = build_right(c, builder, [c.portable], recipe)
        recipe = whole.recipe
        c.record_check("portable session", whole.result)
    c.fallback = spec(PORTABLE)
