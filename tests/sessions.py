"""Build one session from a recipe, without the rest of a compile."""

from graphkiln.analysis.workload import Workload
from graphkiln.backend.build import Setup, build
from graphkiln.targets import resolve


def built(model, recipe):
    """The artifact of the file `model` for this host's CPU."""
    return build(Setup(resolve("cpu"), model.parent, Workload({}, None)), [model], recipe)
