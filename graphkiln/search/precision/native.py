"""Mixes of our own kernels. Each layer's packed weights are an input of one session."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphkiln.backend.artifact import OwnFolder
from graphkiln.backend.native.reduced import schemes
from graphkiln.backend.native.reduced.formats import AT_POINTS, DIRECT, Choice, Mixed, Open, Site
from graphkiln.backend.native.reduced.schemes import SCHEMES, Numbers, Scheme
from graphkiln.backend.recipe import Recipe
from graphkiln.ir.tensors import Array, Scratch
from graphkiln.ort.session import Feed, open_session
from graphkiln.search.candidates import CandidateBuilder
from graphkiln.search.precision.mixer import (
    FULL,
    SIZES_AT_STAKE,
    TIMED_RUNS,
    Layer,
    Mix,
    NoGainError,
    Times,
    Way,
)
from graphkiln.search.timing import Timer
from graphkiln.targets.target import Target

# A layer that takes longer than this for each weight is not waiting for memory.
_READING_SECONDS = 1e-9
_TIMING_SECONDS = 3


def offered(target: Target, precision: str | None) -> list[Scheme]:
    """The schemes of a number format, or of all, that the target can run fast."""
    fitting = (each for each in SCHEMES.values() if each.needs <= target.features)
    return [each for each in fitting if precision in (None, each.precision)]


class NativeMixer:
    """See `Mixer`. Its results are those of the session that `recipe` builds, bit for bit."""

    def __init__(
        self, builder: CandidateBuilder, portable: Path, full: Recipe, offers: Sequence[Scheme]
    ) -> None:
        self._full, self._offers = full, offers
        self._largest = builder.setup.target.largest_weight
        self._folder = OwnFolder(builder.setup.work)
        self._open = Open(Scratch(self._folder.path))
        plain = replace(builder, setup=replace(builder.setup, memory_budget=None, dump=False))
        candidate = plain.build([portable], replace(full, formats=self._open))
        if candidate.built is None:
            raise NoGainError(f"its layers cannot be tried: {candidate.result.reason}")
        self._artifact = candidate.built
        self._sites = {_layer(site): site for site in self._open.sites.values()}
        if not self._sites and self._open.has_spared:
            raise NoGainError(SIZES_AT_STAKE)
        if not self._sites:
            raise NoGainError("it has no native float32 matmul, convolution or attention")
        spec = replace(self._artifact.specs[0], threads=None)
        self._session = open_session(self._artifact.folder, spec)
        self._formats: dict[tuple[Layer, str, Numbers], Array] = {}

    def _choice(self, name: str) -> Choice:
        return Choice(schemes.FULL if name == FULL else SCHEMES[name], self._largest)

    def _format(self, layer: Layer, member: str, name: str) -> Array:
        """On disk, since all schemes together are over twice the size of the model."""
        choice = self._choice(name)
        if (key := (layer, member, choice.numbers(member))) not in self._formats:
            packed = choice.packed(self._sites[layer], member)
            self._formats[key] = Scratch(self._folder.path).tensor(packed).numpy()
        return self._formats[key]

    def _feed(self, mix: Mix, feed: Feed) -> Feed:
        return feed | {
            self._open.inputs[site.name, member].name or "": self._format(
                layer, member, mix.get(layer, FULL)
            )
            for layer, site in self._sites.items()
            for member in site.members
        }

    def run(self, mix: Mix, feed: Feed) -> list[object]:
        """See `Mixer`."""
        return self._session.run(None, self._feed(mix, feed))

    def times(self, feed: Feed, timer: Timer) -> Times:
        """See `Mixer`. Narrow weights alone are only tried where reading them takes the time."""
        arithmetic = [each for each in self._offers if not each.is_for_weights]
        mixes = [dict.fromkeys(self._sites, FULL), *(_mix(s, self._sites) for s in arithmetic)]
        ways, whole = self._profile(mixes, feed, timer)
        waiting = {
            layer: site
            for layer, site in self._sites.items()
            if (layer, FULL) in ways
            and (not arithmetic or ways[layer, FULL] < _READING_SECONDS * _weights(site))
        }
        narrow = [_mix(each, waiting) for each in self._offers if each.is_for_weights]
        is_complete = all((layer, FULL) in ways for layer in self._sites)
        if 2 * sum(ways[layer, FULL] for layer in waiting) > whole:
            # A decoder's schemes are close, so all take turns while the host's speed drifts.
            return Times(*self._profile([*mixes, *narrow], feed, timer), is_complete)
        return Times(ways | self._profile(narrow, feed, timer)[0], whole, is_complete)

    def _profile(
        self, mixes: Iterable[Mix], feed: Feed, timer: Timer
    ) -> tuple[dict[Way, float], float]:
        """The seconds of each layer in each mix, and of the whole first mix."""
        if not (mixes := [mix for mix in mixes if mix]):
            return {}, 0
        # The least of more times is surer, and a small model has the time for them.
        self.run({}, feed)
        started = time.perf_counter()
        self.run({}, feed)
        affordable = int(_TIMING_SECONDS / (time.perf_counter() - started) / len(mixes))
        turns = mixes * min(max(affordable, TIMED_RUNS), 4 * TIMED_RUNS)
        layers = {
            node.name: layer
            for layer in self._sites
            for node in self._open.inputs[layer.name, DIRECT].consumers()
        }
        runs = timer.profile(
            self._artifact.folder,
            self._artifact.specs[0],
            [self._feed(mix, feed) for mix in turns],
            lambda kernel: None if kernel.has_bodies else layers.get(kernel.node, kernel.node),
        )
        timer.check_load()
        seconds = defaultdict(list)
        for mix, run in zip(turns, runs, strict=True):
            for layer in mix.keys() & run.keys():
                seconds[layer, mix[layer]].append(run[layer])
        whole = min(sum(run.values()) for run in runs[:: len(mixes)])
        return {way: min(each) for way, each in seconds.items()}, whole

    def recipe(self, mix: Mix) -> Recipe:
        """See `Mixer`."""
        choices = {layer.name: self._choice(name) for layer, name in mix.items()}
        return replace(self._full, formats=Mixed(choices))


def _layer(site: Site) -> Layer:
    shapes = tuple(weights().shape for weights in site.weights.values())
    return Layer(site.kind, (site.name,), shapes)


def _weights(site: Site) -> int:
    return sum(np.size(weights()) for weights in site.weights.values())


def _mix(scheme: Scheme, sites: dict[Layer, Site]) -> Mix:
    """`scheme` in each of these layers that can have it."""
    return {
        layer: scheme.name
        for layer, site in sites.items()
        if site.kind in scheme.kinds
        and (scheme.at_points == Numbers.ABSENT or AT_POINTS in site.members)
    }
