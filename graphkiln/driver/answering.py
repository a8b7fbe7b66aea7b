"""The step that writes the answers with which `graphkiln check` tests a bundle on another host."""

from graphkiln.driver.context import Context
from graphkiln.ort.session import open_session
from graphkiln.runtime.manifest import ANSWERS
from graphkiln.verification import answers
from graphkiln.verification.yardstick import L2


def write_answers(c: Context) -> None:
    """Keep only answers that the bundle gives here, so that a difference is the other host's."""
    assert c.reference is not None
    is_stepped = any("Quantize" in operator for operator in c.report.operators["before"])
    chosen = answers.choose(c.reference.without_samples(), is_stepped=is_stepped)
    session, approximate = c.builder.open(c.default), None
    if c.default.recipe.is_approximate and c.options.max_error:
        by_l2 = [name for name, metric in c.reference.metrics.items() if metric == L2]
        approximate = answers.Approximate(session, dict.fromkeys(by_l2, c.options.max_error))
        session = open_session(c.portable_folder, c.fallback)
    found = answers.answers_of(chosen, session, approximate, is_random=bool(c.reference.seeds))
    found.write(c.portable_folder / ANSWERS)
