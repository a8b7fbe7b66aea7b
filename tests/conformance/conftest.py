"""`pytest tests/conformance --hypothesis-profile=long` tries far more graphs and larger cases."""

from hypothesis import settings

from tests.conformance.length import LONG_EXAMPLES

settings.register_profile("long", max_examples=LONG_EXAMPLES)
