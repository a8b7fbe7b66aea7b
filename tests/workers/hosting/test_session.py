"""A hosted session gets the files that its manifest names, and no damaged one."""

import asyncio

import pytest
from obstore.store import LocalStore

import graphkiln
from graphkiln.runtime.manifest import MANIFEST, Manifest, digest_of, files_in
from graphkiln_workers.hosting.session import Session
from graphkiln_workers.store.blobs import BlobStore, blob_path
from tests.runtime.test_session import needing

LIBRARY = "lib/kernels.so"


def test_a_library_is_fetched_and_checked(digits, tmp_path):
    bundle, store, scratch = (tmp_path / name for name in ("bundle", "store", "scratch"))
    graphkiln.compile(digits, bundle, native=False, measure=False)
    needing(bundle, LIBRARY)
    scratch.mkdir()
    blobs = BlobStore(LocalStore(store, mkdir=True), store)
    hosts = [vars(Manifest.read(bundle).fingerprint)]

    async def scenario():
        for place in files_in(bundle):
            await blobs.put_file("a", bundle / place, digest_of(bundle / place))
        session = Session("a", digest_of(bundle / MANIFEST))
        try:
            await session.start(blobs, scratch, hosts)
            (folder,) = scratch.iterdir()
            assert (folder / LIBRARY).read_bytes() == (bundle / LIBRARY).read_bytes()
            assert "report.json" not in files_in(folder)

            (store / blob_path("a", digest_of(bundle / LIBRARY))).write_bytes(b"other code")
            with pytest.raises(graphkiln.GraphkilnError, match="no longer stored whole"):
                await session.start(blobs, scratch, hosts)
            assert not session.is_running
        finally:
            await session.close()

    asyncio.run(scenario())
