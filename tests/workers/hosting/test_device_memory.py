"""A device that is out of memory, which a CPU's session stands in for."""

import asyncio
import sys

import onnxruntime as ort
import pytest
from obstore.store import LocalStore

import graphkiln
from graphkiln.runtime.manifest import MANIFEST, Manifest, digest_of, files_in
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.model import Model
from graphkiln_workers.hosting.pool import Pool
from graphkiln_workers.hosting.tensors import Tensor
from graphkiln_workers.process import children
from graphkiln_workers.settings import Settings
from graphkiln_workers.store import provenance
from graphkiln_workers.store.blobs import BlobStore
from tests.graphs import write

ARENA = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9"
# It has memory for a request unless the file that this names exists.
RUNNER = """
import os, struct, sys
def reply(number, body):
    os.write(1, struct.pack("<QQ", number, len(body)) + body)
reply(0, b"+")
while frame := sys.stdin.buffer.read(16):
    number, size = struct.unpack("<QQ", frame)
    is_full = os.path.exists(sys.stdin.buffer.read(size)[1:])
    reply(number, b'-["memory_limit", "too little"]' if is_full else b"+")
"""


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    model = write(tmp_path / "m.onnx", "g (float[1] x) => (float[1] y) { y = Relu(x) }")
    graphkiln.compile(model, tmp_path / "b", native=False, verify=False)
    monkeypatch.setattr(Manifest, "is_for_cpu", False)
    return tmp_path / "b"


@pytest.mark.parametrize(
    ("method", "words", "code"),
    [
        ("run", ARENA, "memory_limit"),
        ("run", "CUDA failure 2: out of memory ; GPU=0", "memory_limit"),
        ("run", "indices element out of data bounds", "invalid_request"),
        ("__init__", "signature " * 99 + ARENA, "memory_limit"),
    ],
    ids=["arena", "driver", "inputs", "opening"],
)
def test_it_is_not_the_fault_of_the_request(bundle, monkeypatch, method, words, code):
    def fail(*_, **__):
        raise RuntimeError(words)

    monkeypatch.setattr(ort.InferenceSession, method, fail)
    with pytest.raises(graphkiln.GraphkilnError) as raised:
        Model(bundle).run([Tensor("x", "FP32", [1], bytes(4))], [], ort.RunOptions())
    assert raised.value.code == code


def test_its_process_ends_and_idle_sessions_make_room(bundle, tmp_path, monkeypatch):
    blobs = BlobStore(LocalStore(tmp_path / "store", mkdir=True), tmp_path / "store")
    manifest, processes = digest_of(bundle / MANIFEST), []

    async def start(*_):
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        processes.append(
            await asyncio.create_subprocess_exec(sys.executable, "-Sc", RUNNER, **pipes)
        )
        return processes[-1]

    async def scenario():
        for tenant in "ab":
            for place in files_in(bundle):
                await blobs.put_file(tenant, bundle / place, digest_of(bundle / place))
            await provenance.vouch(blobs, tenant, manifest)
        pool = Pool(blobs, Settings(), tmp_path)
        supervising = asyncio.create_task(pool.supervise())
        try:
            await pool.call("a", manifest, [protocol.INFER])
            with pytest.raises(graphkiln.GraphkilnError, match="too little") as raised:
                await pool.call("b", manifest, [protocol.INFER + bytes(bundle)])
            assert raised.value.code == "memory_limit"
            # The idle session, the one that ran out, and its second try.
            assert [each.returncode is not None for each in processes] == [True] * 3
            assert await pool.call("b", manifest, [protocol.INFER]) == [protocol.DONE]
        finally:
            supervising.cancel()
            await asyncio.gather(supervising, return_exceptions=True)

    monkeypatch.setattr(children, "start", start)
    asyncio.run(scenario())
