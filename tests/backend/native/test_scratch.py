import subprocess
from pathlib import Path

from graphkiln.backend.native import toolchain
from tests.backend.native.libraries import STRICT, host_isa


def test_scratch_space_keeps_its_pages_and_no_two_users_share_any(tmp_path):
    sources = Path(__file__).with_name("scratch_users.c"), toolchain.SOURCES / "scratch.c"
    flags = [*host_isa().flags(), *toolchain.FLAGS, *STRICT, f"-I{toolchain.SOURCES}", "-s"]
    toolchain.compile_c([*flags, *sources, "-o", "program"], tmp_path, toolchain.cache_folder())
    done = subprocess.run(tmp_path / "program", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "intact\n", "")
