"""The step that lowers the precision: which schemes a compile has, and the search among them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from graphkiln.backend.native.reduced.schemes import SCHEMES
from graphkiln.backend.recipe import NATIVE
from graphkiln.driver.context import Context
from graphkiln.errors import invalid_options
from graphkiln.options import Options
from graphkiln.search.precision import native
from graphkiln.search.precision.mixer import Mixer, NoGainError
from graphkiln.search.precision.provider import ProviderMixer
from graphkiln.search.precision.rewriting.mixer import RewritingMixer
from graphkiln.search.precision.rewriting.precisions import PRECISIONS
from graphkiln.search.precision.search import PrecisionSearch
from graphkiln.targets.target import CPU, Target

# The share of `tune_seconds` for trying layers one by one. Timing and building take the rest.
_TRIAL_SHARE = 1 / 6


def check(options: Options, target: Target) -> None:
    """Raise `invalid_options` for a number format that the session cannot have."""
    option = target.inexact_option
    if option and options.provider_options.get(option.name) == option.value:
        asked = f"provider_options: {option.name}={option.value} lowers the precision"
        if options.max_error is None:
            raise invalid_options(f"{asked}, so it needs max_error, the error to allow")
        if options.precision is not None:
            raise invalid_options(f"{asked} to {option.precision}, so leave out precision")
    if (name := options.precision) is None:
        return
    if name not in target.precisions:
        needs = {need for s in SCHEMES.values() if s.precision == name for need in s.needs}
        hardware = "GPU targets" if name == "fp16" else "CPU targets"
        if needs and target.device == CPU:
            hardware = f"the target cpu on a host with {' and '.join(needs).upper()} instructions"
        offer = f"{target.name} offers {', '.join(target.precisions) or 'none'}"
        raise invalid_options(f"precision: {name} is for {hardware}; {offer}")
    if not options.native and name not in PRECISIONS:
        raise invalid_options(f"precision: {name} needs native kernels, which are switched off")


def _mixer(c: Context, tests: Sequence[int]) -> Mixer:
    assert c.reference is not None
    recipe, wanted, kernels = c.default.recipe, c.options.precision, c.report.native
    offers = native.offered(c.target, wanted)
    # Tuning may have dropped kernels that gain nothing in float32.
    if offers and kernels is not None and kernels.reason is None and NATIVE not in c.blamed:
        return native.NativeMixer(c.builder, c.portable, replace(recipe, native=True), offers)
    names = [name for name in c.target.precisions if name in PRECISIONS and wanted in (None, name)]
    if not names:
        cause = f"{wanted} needs native kernels" if wanted else "it has no lower precision"
        raise NoGainError(f"on this {c.target.name}, {cause}")
    precision = PRECISIONS[names[0]]
    if precision.calibrates and max(tests) >= c.reference.samples:
        raise NoGainError(f"without native kernels, {precision.name} needs two samples")
    feeds = [c.reference.feeds[test] for test in tests]
    return RewritingMixer(c.builder.setup, c.portable, recipe, precision, feeds)


def _searches(c: Context) -> Iterator[tuple[str | None, Callable[[Sequence[int]], Mixer]]]:
    """The number format and the mixer of each. The provider's option may be asked for, or off."""
    option, wanted = c.target.inexact_option, c.options.precision
    given = c.options.provider_options.get(option.name) if option else None
    if option is None or given != option.value:
        yield wanted, lambda tests: _mixer(c, tests)
    if option is not None and wanted is None and given in (None, option.value):
        yield option.precision, lambda _: ProviderMixer(c.builder, c.portable, c.default)


def lower(c: Context) -> None:
    """Search for a faster session in lower precision, within the error that is allowed."""
    seconds, results = c.options.tune_seconds * _TRIAL_SHARE, []
    for name, make_mixer in _searches(c):
        search = PrecisionSearch(c.builder, c.portable, name, seconds=seconds, timer=c.timer)
        results.append((search, search.run(c.default, make_mixer)))
    search, winner = max(results, key=lambda each: each[0].record.speed_up or 0)
    c.adopt(winner)
    record = c.report.precision = search.record
    c.report.warnings += search.warnings
    records = [each.record for each, _ in results]
    record.requested = records[0].requested
    record.mixes = [mix for each in records for mix in each.mixes]
    for other in (each for each in records if each is not record):
        for mix in other.mixes:
            mix.is_chosen = False
    if record.reason:
        record.reason = "; ".join(dict.fromkeys(each.reason for each in records if each.reason))
        c.report.warnings.append(f"the session keeps its precision: {record.reason}")
