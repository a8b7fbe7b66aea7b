"""Use a decoder as an application does: a prompt, and then steps that feed its caches back."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphkiln.analysis.decoders import Decoder
from graphkiln.ort.session import Feed
from graphkiln.verification.expectation import Test
from graphkiln.verification.inputs import Generator, Plan
from graphkiln.verification.relations import Axis, Shapes
from graphkiln.verification.sizing import Sizing, resized
from graphkiln.verification.values import Style


class Text(NamedTuple):
    """The size of one generation."""

    batch: int
    prompt: int
    steps: int


SHORT, TIMED, TYPICAL = Text(2, 5, 3), Text(1, 64, 3), Text(1, 16, 2)


class Generation(NamedTuple):
    """Its tests, in order."""

    prefill: Test | None
    """None for a graph that only takes steps."""
    steps: list[Test]
    prompt: int


class Generations:
    """`record` runs the original, and returns the test unless that fails."""

    def __init__(
        self,
        decoder: Decoder,
        generator: Generator,
        record: Callable[[Feed], Test | None],
        caches_of: Callable[[Test], Feed],
    ) -> None:
        self._decoder, self._generator = decoder, generator
        self._record, self._caches_of = record, caches_of
        roles = generator.roles
        self._positions = [name for name, role in roles.items() if role.is_position]
        self._masks = {name for name, role in roles.items() if role.is_mask}
        self._text_masks = list(filter(self._covers_text, self._masks))

    def _covers_text(self, mask: str) -> bool:
        """Whether it is as long as the cache and the tokens, whatever its axis is called."""
        cache, axis = next(iter(self._decoder.lengths.items()))
        shapes = (plan.shapes for plan, _ in self._generator.accepted)
        inputs = mask, cache, self._decoder.tokens
        fits = [
            tuple(own[mask][1:]) == (own[cache][axis] + own[self._decoder.tokens][1],)
            for own in shapes
            if all(name in own for name in inputs) and own[cache][axis]
        ]
        return bool(fits) and all(fits)

    def run(self, text: Text) -> Generation | None:
        """None unless the original takes at least one step."""
        axes, bases = self._generator.axes, [plan.shapes for plan, _ in self._generator.accepted]
        for base in (axes.shapes(Sizing(text.batch, text.prompt, 0)), *bases[:1]):
            prefill = None
            if self._decoder.takes_prompt:
                prefill = self._record(self._feed(base, text.batch, 0, text.prompt))
            if steps := list(self._steps(base, text, prefill)):
                return Generation(prefill, steps, text.prompt)
        return None

    def _steps(self, base: Shapes, text: Text, before: Test | None) -> Iterator[Test]:
        for past in range(text.prompt, text.prompt + text.steps):
            feed = self._feed(base, text.batch, past, 1)
            if before is not None:
                feed = feed | self._unchanged(before.feed, feed) | self._caches_of(before)
            if (test := self._record(feed)) is None:
                return
            test.after, before = before, test
            yield test

    def _unchanged(self, before: Feed, feed: Feed) -> Feed:
        """Such as an encoder's states."""
        own = {self._decoder.tokens, self._decoder.switch, *self._positions, *self._masks}
        alike = (name for name in feed if np.shape(before.get(name, ())) == np.shape(feed[name]))
        return {name: before[name] for name in alike if name not in own}

    def _feed(self, base: Shapes, batch: int, past: int, new: int) -> Feed:
        decoder = self._decoder
        sizes = {(decoder.tokens, 0): batch, (decoder.tokens, 1): new}
        sizes |= dict.fromkeys(decoder.lengths.items(), past)
        sizes |= {(name, 1): past + new for name in self._text_masks}
        decision = {} if decoder.switch is None else {decoder.switch: past > 0}
        feed = self._generator.feed(Plan(self._shapes(base, sizes), Style.SIGNED, decision))
        # A batch pads its shorter prompts in front. A model without positions cannot be told that.
        padding = np.arange(batch)[:, None] * bool(self._positions)
        places = np.arange(past + new) - padding
        for name in self._masks & feed.keys():
            is_of_tokens = np.shape(feed[name]) == places.shape
            feed[name] = np.full_like(feed[name], places >= 0 if is_of_tokens else 1)
        for name in self._positions:
            own = np.maximum(places[:, past:], 0)
            if np.shape(feed.get(name, ())) in (own.shape, own.shape[1:]):
                feed[name] = np.full_like(feed[name], own if feed[name].ndim > 1 else own[0])
        return feed

    def _shapes(self, shapes: Shapes, sizes: Mapping[Axis, int]) -> Shapes:
        axes = self._generator.axes
        for group in axes.groups:
            if given := [sizes[axis] for axis in group if axis in sizes]:
                shapes = resized(shapes, group, given[0])
        return axes.solve(shapes, sizes)
