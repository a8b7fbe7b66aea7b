"""Passing a request for a hosted session to a worker that offers its target."""

import json
import logging
from collections import Counter
from typing import Any, NamedTuple

import grpc

from graphkiln.errors import Code, GraphkilnError
from graphkiln.runtime.host import suits_version
from graphkiln_service.auth import peers
from graphkiln_service.core.catalogue import Catalogue
from graphkiln_workers.hosting import protocol
from graphkiln_workers.hosting.protocol import Message
from graphkiln_workers.jobs.registry import Announcement, Endpoint, Offer
from graphkiln_workers.process import logs
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import hashed

_OPTIONS = [
    *protocol.CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # This is how long connecting may take.
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A host that vanishes in the middle of a call closes no connection.
    ("grpc.keepalive_time_ms", protocol.PING_MS),
    ("grpc.keepalive_timeout_ms", protocol.PING_MS),
    ("grpc.http2.ping_timeout_ms", protocol.PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_MAX_KNOWN = 10_000

log = logging.getLogger(__name__)


class _Needs(NamedTuple):
    target: str
    fingerprint: dict[str, str]
    oldest_onnxruntime: str | None


class Forwarder:
    def __init__(self, blobs: BlobStore, catalogue: Catalogue) -> None:
        self._blobs, self._catalogue = blobs, catalogue
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._calls = Counter[str]()
        self._needs: dict[tuple[str, str], _Needs] = {}

    async def call(self, tenant: str, manifest: str, request: Message) -> Message:
        """Inference changes nothing, so if a worker does not answer the next one is asked."""
        target, fingerprint, _ = await self._needs_of(tenant, manifest)
        tried: set[str] = set()
        for fresh in (False, True):
            workers = await self._catalogue.running(fresh=fresh)
            await self._forget_all_but(workers)
            for endpoint in _ranked(workers, manifest, target, fingerprint):
                if endpoint.token not in tried:
                    tried.add(endpoint.token)
                    if (reply := await self._ask(endpoint, tenant, manifest, request)) is not None:
                        return protocol.opened(reply)
        if not any(_ranked(workers, manifest, target, fingerprint)):
            raise GraphkilnError(Code.UNAVAILABLE, f"no running worker offers {target}")
        hint = "one on another host needs GRAPHKILN_SESSION_HOST"
        raise GraphkilnError(Code.UNAVAILABLE, f"no worker for {target} answers; {hint}")

    async def mismatch(self, tenant: str, manifest: str) -> str | None:
        """How the workers that would host a bundle differ from the one that built it, if all do."""
        target, fingerprint, oldest = await self._needs_of(tenant, manifest)
        workers = await self._catalogue.running(fresh=False)
        hosts = [o for each in workers for o in each.offers if _can_host(o.target, target)]
        offers = [
            dict(o.built_for) for o in sorted(hosts, key=lambda offer: offer.target != target)
        ]
        built = fingerprint["onnxruntime"]
        for offer in offers:
            if suits_version(built, oldest, offer["onnxruntime"]):
                offer["onnxruntime"] = built
        if not offers or any(fingerprint.items() <= offer.items() for offer in offers):
            return None
        key = next(key for key in fingerprint if fingerprint[key] != offers[0].get(key))
        return f"it was checked with {key} {fingerprint[key]}, and runs with {offers[0].get(key)}"

    async def aclose(self) -> None:
        await self._forget_all_but([])

    async def _needs_of(self, tenant: str, manifest: str) -> _Needs:
        if (known := self._needs.get((tenant, manifest))) is None:
            try:
                download = await self._blobs.open(tenant, manifest)
                fields = json.loads(b"".join([chunk async for chunk in download.chunks]))
            except GraphkilnError:
                raise protocol.lost_bundle() from None
            if len(self._needs) >= _MAX_KNOWN:
                self._needs.clear()
            oldest = next(
                (each.get("oldest_onnxruntime") for each in fields.get("faster", ())), None
            )
            known = self._needs[tenant, manifest] = _Needs(
                fields["target"], fields["fingerprint"], oldest
            )
        return known

    async def _ask(
        self, endpoint: Endpoint, tenant: str, manifest: str, request: Message
    ) -> Message | None:
        if _has_left_its_port(endpoint):
            log.warning("the worker at %s has gone", endpoint.address)
            # Or it would keep connecting to whoever is there now.
            if endpoint.address not in self._calls and endpoint.address in self._channels:
                await self._channels.pop(endpoint.address).close()
            return None
        if (channel := self._channels.get(endpoint.address)) is None:
            channel = grpc.aio.insecure_channel(endpoint.address, _OPTIONS)
            self._channels[endpoint.address] = channel
        about = {"token": endpoint.token, "tenant": tenant, "manifest": manifest}
        metadata = (*about.items(), ("x-request-id", logs.request_id.get()))
        method = f"/{protocol.SERVICE}/{protocol.METHOD}"
        stubs: Any = channel
        if len(request) == 1:  # This takes fewer trips through the event loop.
            call = stubs.unary_stream(method)(request[0], metadata=metadata)
        else:
            call = stubs.stream_stream(method)(iter(request), metadata=metadata)
        self._calls[endpoint.address] += 1
        try:
            return [piece async for piece in call] or None
        except grpc.aio.AioRpcError as error:
            log.warning("the worker at %s gave no answer: %s", endpoint.address, error.code().name)
            return None
        finally:
            call.cancel()  # If our caller has gone, this is how the worker learns of it.
            self._calls -= Counter([endpoint.address])

    async def _forget_all_but(self, workers: list[Announcement]) -> None:
        for address in self._channels.keys() - {w.endpoint.address for w in workers if w.endpoint}:
            if address not in self._calls and (channel := self._channels.pop(address, None)):
                await channel.close()


def _has_left_its_port(endpoint: Endpoint) -> bool:
    """A dead worker stays announced for some seconds, in which another user can take its port."""
    host, _, port = endpoint.address.rpartition(":")
    host = host.strip("[]")
    if endpoint.user is None or host not in ("127.0.0.1", "::1") or not peers.can_tell(host):
        return False
    return peers.user_listening((host, int(port))) != endpoint.user


def _can_host(offered: str, target: str) -> bool:
    return offered == target or (offered.startswith("cpu:") and target.startswith("cpu:"))


def _ranked(
    workers: list[Announcement], manifest: str, target: str, fingerprint: dict[str, str]
) -> list[Endpoint]:
    """Exact matches first, then the workers whose own variant the target is.

    Of those, the CPUs with the most features, which a session may need. Every API process ranks
    alike, so a session is warm in one place. Any other CPU comes last, and runs the portable graph.
    """

    def rank(worker: str, offer: Offer) -> tuple[object, ...]:
        is_other = offer.target != target, offer.built_for != fingerprint
        return is_other, offer.is_for_older_cpus, -len(offer.features), hashed(manifest, worker)

    ranks = [
        (rank(each.worker, offer), each.endpoint)
        for each in workers
        for offer in each.offers
        if _can_host(offer.target, target) and each.endpoint is not None
    ]
    return [endpoint for _, endpoint in sorted(ranks, key=lambda pair: pair[0])]
