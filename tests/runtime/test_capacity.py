"""Threads and memory follow the affinity and the cgroups."""

import os

import pytest

import graphkiln
from graphkiln.driver.resources import Limits
from graphkiln.ort import session
from graphkiln.runtime import capacity
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.opening import session_options

GIB = 1 << 30
V1_UNLIMITED = 2**63 - 4096
V2 = [("/", "v2", "cgroup2", "rw")]


def v1(root):
    return [(root, "cpu", "cgroup", "rw,cpu,cpuacct"), (root, "memory", "cgroup", "rw,memory")]


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Lay out the cgroups of a host with 16 cores of two threads each."""

    def lay_out(memberships, mounts, files):
        lines = [
            f"{n} 1 0:{n} {root} {tmp_path}/the\\040groups/{place} rw shared:9 - {kind} x {options}"
            for n, (root, place, kind, options) in enumerate(mounts)
        ]
        (tmp_path / "mountinfo").write_text("\n".join(lines))
        (tmp_path / "cgroup").write_text(memberships)
        for name, text in files.items():
            (path := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    monkeypatch.setattr(capacity, "_SELF", tmp_path)
    monkeypatch.setattr(capacity, "_core_of", lambda cpu: cpu % 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    return lay_out


@pytest.mark.parametrize(
    ("memberships", "mounts", "files", "expected"),
    [
        ("0::/", V2, {"v2/cpu.max": "max 100000", "v2/memory.max": "max"}, (32, 0, 64)),
        ("0::/", V2, {"v2/cpu.max": "150000 100000", "v2/memory.max": GIB}, (2, 2, 1)),
        ("0::/", V2, {"v2/cpu.max": "1000 100000", "v2/memory.high": 2 * GIB}, (1, 1, 2)),
        ("0::/", V2, {"v2/cpu.max": "2400000 100000", "v2/memory.max": 99 * GIB}, (24, 16, 64)),
        (
            "0::/pod/box",
            V2,
            {"v2/pod/cpu.max": "300000 100000", "v2/pod/box/cpu.max": "800000 100000"}
            | {"v2/pod/memory.max": 8 * GIB, "v2/pod/box/memory.max": 4 * GIB}
            | {"v2/other/memory.max": GIB},
            (3, 3, 4),
        ),
        ("0::/../other", V2, {"v2/memory.max": GIB}, (32, 0, 64)),
        (
            "4:memory:/a/b\n2:cpu,cpuacct:/c/d\n0::/",
            v1("/") + V2,
            quota("cpu/c", 400000)
            | quota("cpu/c/d", -1)
            | {"memory/a/memory.limit_in_bytes": 2 * GIB}
            | {"memory/a/b/memory.limit_in_bytes": V1_UNLIMITED},
            (4, 4, 2),
        ),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
            v1("/docker/1"),
            quota("cpu", 200000) | {"memory/memory.limit_in_bytes": 3 * GIB},
            (2, 2, 3),
        ),
        ("", [], {}, (32, 0, 64)),
    ],
    ids=["free", "v2", "tiny", "ample", "nested", "outside", "v1 nested", "v1 docker", "none"],
)
def test_cgroups(host, memberships, mounts, files, expected):
    host(memberships, mounts, files)
    found = capacity.cores(), capacity.session_threads(), capacity.memory(64 * GIB) / GIB
    assert found == expected


def test_the_default_cap_is_shared_out_of_the_containers_memory(host):
    host("0::/", V2, {"v2/memory.max": 400 << 20})
    assert Limits.of(1, None).memory == 300 << 20


def test_a_session_follows_the_affinity():
    if os.cpu_count() == 1:
        pytest.skip("one core cannot be narrowed")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        options = [session_options(SessionSpec("", threads=threads)) for threads in (None, 3)]
    finally:
        os.sched_setaffinity(0, allowed)
    assert [each.intra_op_num_threads for each in options] == [1, 3]


def test_every_session_of_a_compile_heeds_its_threads(digits, tmp_path, monkeypatch):
    asked = set()

    def noting(spec):
        asked.add(spec.threads)
        return session_options(spec)

    monkeypatch.setattr(session, "session_options", noting)
    graphkiln.compile(digits, tmp_path / "out", threads=1, native=False, measure=False)
    assert asked == {1}
