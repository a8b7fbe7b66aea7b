import subprocess
import sys

from graphkiln import scratch

HOLD = """
import pathlib, sys
from graphkiln import scratch
with scratch.scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").touch()
    print(folder, flush=True)
    input()
"""


def test_a_folder_is_private_and_goes_with_its_block(tmp_path):
    with scratch.scratch_folder(tmp_path) as folder:
        (root,) = tmp_path.iterdir()
        assert (root.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])
        (folder / "weights").touch()
    assert not list(tmp_path.iterdir())


def test_a_folder_is_swept_only_once_its_maker_is_dead(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
        maker.stdout.readline()
        scratch.sweep(tmp_path)
        assert len(list(tmp_path.rglob("weights"))) == 1
        maker.kill()
    with scratch.scratch_folder(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_nothing_else_is_swept(tmp_path):
    for name in ("mine", "tmpabcd1234", ".graphkiln-notes", ".graphkiln-" + "0" * 20):
        (tmp_path / name).mkdir(mode=0o700)
        (tmp_path / name / "lock").touch()
    (tmp_path / scratch.signed_name("scratch")).symlink_to(tmp_path / "mine")
    before = sorted(tmp_path.rglob("*"))
    scratch.sweep(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
