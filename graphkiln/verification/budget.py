"""Check that a model's error stays within a budget, in place of the tolerances."""

import math
from collections.abc import Callable

from graphkiln.errors import GraphkilnError
from graphkiln.ort.session import OrtError
from graphkiln.report import APPROXIMATE, DIFFERENT, UNVERIFIED, OutputError, Verification
from graphkiln.verification.reference import Reference
from graphkiln.verification.running import Runnable, outputs_of, plain_words


def check_budget(
    reference: Reference, open_session: Callable[[], Runnable], max_error: float
) -> Verification:
    """The samples decide. Without any, the usual generated inputs do."""
    if not reference.feeds:
        return reference.check(open_session)  # It says why the original does not run.
    feeds = reference.feeds[: reference.samples or None]
    try:
        session, names = open_session(), reference.output_names
        runs = {test: outputs_of(session, names, feed) for test, feed in enumerate(feeds)}
    except (OrtError, GraphkilnError) as error:
        return Verification(verdict=DIFFERENT, reason=f"it does not run: {plain_words(error)}")
    errors = reference.errors_by_output(runs)
    worst = max(errors, key=errors.__getitem__)
    data = "the samples" if reference.samples else "generated inputs only"
    measured = f"the {reference.metrics[worst]} error of {worst!r} is {errors[worst]:.3g} on {data}"
    if math.isinf(errors[worst]):
        verdict = DIFFERENT
        reason = f"on {data}, {worst!r} has another shape or type, other NaNs or infinities, or "
        reason += "values where the original has only zeros"
    elif errors[worst] > max_error:
        verdict, reason = DIFFERENT, f"{measured}, over the {max_error:g} allowed"
        reason += "; the model's random draws may be the cause" * bool(reference.seeds)
    elif any(map(reference.shows_errors, runs)):
        verdict, reason = APPROXIMATE, f"{measured}, within the {max_error:g} allowed"
    else:
        verdict, reason = UNVERIFIED, f"the outputs have nothing to measure an error by on {data}"
    return Verification(
        verdict=verdict,
        reason=reason,
        samples=reference.samples,
        generated=len(feeds) - reference.samples,
        max_error=max_error,
        errors=[
            OutputError(
                name=name,
                metric=reference.metrics[name],
                error=error if math.isfinite(error) else None,
                passed=error <= max_error,
            )
            for name, error in errors.items()
        ],
    )
