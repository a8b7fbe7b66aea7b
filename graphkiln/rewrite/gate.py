"""Decide whether a change that a rule declares would show in the model's results."""

import onnx_ir as ir

from graphkiln.analysis.exactness import Change, Exactness
from graphkiln.analysis.shapes import Facts


class Gate:
    """One for each model. It analyses the model as seldom as it can.

    Edits keep what the original promises, so a change that was once unseen stays so. A refusal may
    be out of date, and is checked again once in each round that follows an edit.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._exactness: Exactness | None = None
        self._is_edited = self._is_stale = False

    def analyse(self) -> Exactness:
        """Analyse the model as it is now."""
        self._exactness = Exactness(self._facts.model, self._facts)
        self._is_edited = self._is_stale = False
        return self._exactness

    def hides(self, change: Change, value: ir.Value) -> bool:
        """Whether nothing would see such a change in `value`."""
        if not change or (self._exactness is not None and not self._exactness.shows(change, value)):
            return True
        return (self._exactness is None or self._is_stale) and not self.analyse().shows(
            change, value
        )

    def note_edit(self) -> None:
        """Some rule has fired."""
        self._is_edited = True

    def note_replacement(self, old: ir.Value, new: ir.Value, *, is_fresh: bool) -> None:
        """The consumers of `old` go over to `new`."""
        if self._exactness is not None:
            self._exactness.note_replacement(old, new, is_fresh=is_fresh)

    def start_round(self) -> None:
        """Allow one more analysis, if there is anything new to find."""
        self._is_stale = self._is_edited
