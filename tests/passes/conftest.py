import pytest

pytest.register_assert_rewrite(
    "tests.conformance.judge", "tests.conformance.observed", "tests.passes.cases"
)
