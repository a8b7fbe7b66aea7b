import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("GRAPHKILN_SERVER", None)


def pytest_configure():
    from tests.devices import use_software_vulkan

    use_software_vulkan()


pytest.register_assert_rewrite(
    "tests.conformance.judge", "tests.conformance.observed", "tests.passes.cases"
)


@pytest.fixture
def digits(tmp_path):
    """The example model, alone in a folder."""
    from examples.digits import build

    path = tmp_path / "source" / "digits.onnx"
    path.parent.mkdir()
    path.write_bytes(build().SerializeToString())
    return path


@pytest.fixture(autouse=True)
def first_session_stays(monkeypatch):
    """A session that loses the last race is replaced, and no test may hang on the machine's speed.

    A compile in another process needs `measure=False` if its test looks into the session.
    """
    monkeypatch.setattr("graphkiln.driver.racing.is_slower", lambda _: False)
