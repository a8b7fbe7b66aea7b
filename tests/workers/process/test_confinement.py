"""A confined process has its own folder and the installation, and nothing else."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

from graphkiln_workers.process import children, confinement, system_calls

PROBE = """
import json, os, socket, subprocess, sys, tempfile
from pathlib import Path

own, top, attempts = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])

def python(code):
    if subprocess.run([sys.executable, "-P", "-c", code], stderr=subprocess.DEVNULL).returncode:
        raise PermissionError

def works(attempt):
    try:
        exec(attempt, globals())
    except OSError:
        return False
    return True

print(json.dumps([attempt for attempt in attempts if works(attempt)]))
"""
ALLOWED = [
    "(own / 'a').mkdir(); (own / 'b').write_text('b'); (own / 'b').rename(own / 'a/b')",
    "tempfile.TemporaryFile().close()",
    "Path('/proc/cpuinfo').read_text(); Path('/proc/self/status').read_text()",
    "import package",
    "python('import package, graphkiln.errors, sqlite3')",
]
FILES = [
    "(top / 'checkout/.data/secret').read_text()",
    "os.listdir(top / 'checkout/.data')",
    "(top / 'home/secret').read_text()",
    "(top / 'other-job/secret').read_text()",
    "(top / 'other-job/new').touch()",
    "(top / 'checkout/package/__init__.py').open('a')",
    "(top / 'home/secret').chmod(0o666)",
    "os.link(top / 'home/secret', own / 'hard')",
    "(own / 'soft').symlink_to(top / 'home/secret')",
    "python(f'open(\\'{top}/home/secret\\')')",
    "Path(f'/proc/{os.getppid()}/environ').read_bytes()",
    "Path(f'/proc/{os.getppid()}/cmdline').read_bytes()",
    "os.kill(os.getppid(), 0)",
]


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Run each attempt in one child of `children.start`, and return those that work."""
    for name in ("checkout/.data/secret", "home/secret", "other-job/secret", "job/model"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o600)
    (tmp_path / "checkout/package").mkdir()
    (tmp_path / "checkout/package/__init__.py").touch()
    (tmp_path / "checkout/probe.py").write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "checkout"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    async def run(attempts):
        child = await children.start("probe", tmp_path / "job", tmp_path, json.dumps(attempts))
        return json.loads((await child.communicate())[0])

    return lambda attempts: asyncio.run(run(attempts))


@pytest.fixture
def sockets(tmp_path_factory):
    """Attempts to reach a listener of each kind."""
    folder, local = tmp_path_factory.mktemp("s"), ("127.0.0.1", 0)
    kinds = [
        (socket.AF_INET, socket.SOCK_STREAM, local),
        (socket.AF_INET, socket.SOCK_DGRAM, local),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "stream")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "datagrams")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}"),
    ]
    listeners, attempts = [], []
    for family, kind, address in kinds:
        listeners.append(listener := socket.socket(family, kind))
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        call = "connect(" if kind == socket.SOCK_STREAM else "sendto(b'x', "
        attempts.append(f"socket.socket({family}, {kind}).{call}{listener.getsockname()!r})")
    yield attempts
    for listener in listeners:
        listener.close()


def need_confinement(tmp_path):
    if gaps := confinement.gaps(tmp_path):
        pytest.skip(f"on this kernel a confined process can {gaps[0]}")


def test_only_its_folder_and_the_installation_are_in_reach(probe, sockets, tmp_path):
    need_confinement(tmp_path)
    assert probe([*ALLOWED, *FILES, *sockets]) == ALLOWED


def test_the_switch_turns_it_off_with_a_warning(probe, sockets, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(confinement.OFF_SWITCH, "1")
    assert probe(attempts := [*ALLOWED, *FILES, *sockets]) == attempts
    confinement.warn_of_gaps(tmp_path)
    assert confinement.OFF_SWITCH in caplog.text


def test_a_kernel_without_landlock_still_has_no_sockets_and_is_named(sockets, tmp_path):
    need_confinement(tmp_path)
    script = f"""
import errno, pathlib, socket, seccompy
from graphkiln_workers.process import confinement
(kernel := seccompy.Filter()).errno("landlock_create_ruleset", errno.ENOSYS)
kernel.load()
confinement.warn_of_gaps(pathlib.Path.cwd())
confinement.confine(pathlib.Path.cwd())
for attempt in {sockets}:
    try:
        exec(attempt)
    except PermissionError:
        print("refused")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"refused"] * len(sockets)
    assert done.stderr.count(b"\n") == 1
    assert b"use all of this user's files, for want of Landlock" in done.stderr


def test_other_gaps_are_named(tmp_path, monkeypatch):
    need_confinement(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(system_calls, "can_filter", lambda: False)
    data, sockets = confinement.gaps(tmp_path / "data")
    assert ("read the data folder" in data, "seccomp" in sockets) == (True, True)
