"""The record of a search for lower precision, for the tests of how it is shown."""

from graphkiln.report import MixRecord, Precision

SEARCH = Precision(
    requested=None,
    max_error=0.01,
    metrics={"logits": "kl", "hidden": "l2"},
    inputs="generated",
    search_samples=[],
    held_out_samples=[],
    error=0.005,
    speed_up=2,
    layers={"a": "int16", "b": "int8 by row", "c": "int16"},
    mixes=[
        MixRecord(layers={"int8 by row": 3}, search_error=0.1, speed_up=3, is_built=False),
        MixRecord(layers={"int16": 3}, search_error=0.0001, speed_up=1.5, is_built=False),
        MixRecord(layers={"bf16": 3}, search_error=0.008, speed_up=1.2, is_built=False),
        MixRecord(layers={"int4": 3}, rejected="it does not run"),
        MixRecord(
            layers={"int8 by row": 1, "int16": 2},
            search_error=0.004,
            held_out_error=0.005,
            speed_up=2,
            is_chosen=True,
        ),
    ],
)
