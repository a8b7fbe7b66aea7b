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
