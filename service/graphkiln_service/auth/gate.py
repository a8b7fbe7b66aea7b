"""Who is calling, and whether they may: keys, users, hosts and origins, and the rate."""

import ipaddress
import os
import re
import secrets
import socket
import time
from urllib.parse import urlsplit

from graphkiln.client.transport import is_loopback
from graphkiln.errors import Code, GraphkilnError
from graphkiln_service.auth import peers
from graphkiln_service.auth.keys import Keys
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.process import logs
from graphkiln_workers.store.names import DEFAULT_TENANT

_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")


def begin_request(given: str | None) -> str:
    """Choose the id that this request's log lines carry: the caller's, if that is plain text."""
    is_usable = given and _REQUEST_ID.fullmatch(given) and not given.startswith("gk_")
    logs.request_id.set(id := given if given and is_usable else secrets.token_hex(8))
    return id


class Gate:
    """`address` is the one that the service listens on."""

    def __init__(self, settings: ServiceSettings, keys: Keys, address: str) -> None:
        self._keys, self._no_auth, self._rate = keys, settings.no_auth, settings.max_rate
        self.address, self._is_local = address, is_loopback(address)
        self._own_names = {settings.host.lower(), socket.gethostname().lower()}
        # Elsewhere a page that has pointed its name here has neither a key nor our certificate.
        self._checks_host = self._is_local or (self._no_auth and settings.tls_cert is None)
        self._hosts = {name.strip().lower() for name in settings.allowed_hosts.split(",")} - {""}
        self._buckets: dict[str, tuple[float, float]] = {}

    async def needs_keys(self) -> bool:
        return not self._no_auth and (not self._is_local or bool(await self._keys.all()))

    async def check_settings(self) -> None:
        if self._no_auth or await self._keys.all():
            return
        if not self._is_local:
            fault = f"others can reach {self.address}"
        elif not peers.can_tell(self.address):
            fault = "this system does not say which of its users a connection is from"
        else:
            return
        raise GraphkilnError(
            Code.INVALID_SETTINGS,
            f"{fault}, and there are no API keys: make one with "
            "`graphkiln keys add TENANT`, or let anyone in with --no-auth",
        )

    def check_browser(self, host: str, origin: str | None) -> None:
        """Keep out other sites' pages, which can send to any address or point their name at it."""
        if self._checks_host and not self._is_own(_host_name(f"//{host}")):
            message = f"the Host {host[:100]!r} is not this service's (GRAPHKILN_ALLOWED_HOSTS)"
            raise GraphkilnError(Code.FORBIDDEN, message)
        is_own = origin is None or origin.partition("://")[2].lower() == host.lower()
        if not is_own and _host_name(origin or "") not in self._hosts:
            raise GraphkilnError(Code.FORBIDDEN, "the Origin is another site's, and is refused")

    def _is_own(self, name: str) -> bool:
        if is_loopback(name) or name in self._hosts:
            return True
        # Only a name can be pointed elsewhere, so any address will do, such as a container's host.
        return not self._is_local and (name in self._own_names or _is_address(name))

    async def admit(
        self, authorization: str | None, peer: peers.Address, own: peers.Address
    ) -> str:
        """The tenant of a caller at `peer` who has reached `own`. It counts towards their rate."""
        tenant: str | None = DEFAULT_TENANT
        if await self.needs_keys():
            scheme, _, key = (authorization or "").partition(" ")
            tenant = await self._keys.tenant_of(key.strip()) if scheme.lower() == "bearer" else None
        # Root can read the data folder anyway.
        elif not self._no_auth and peers.user_at(peer, own) not in (os.geteuid(), 0):
            raise GraphkilnError(
                Code.FORBIDDEN,
                "without API keys, the service answers only the user who runs it: "
                "that user can let others in with `graphkiln keys add TENANT`",
            )
        if tenant is None:
            fault = "the API key is not valid" if authorization else "an API key is needed"
            hint = "send `Authorization: Bearer KEY`, or set GRAPHKILN_API_KEY"
            raise GraphkilnError(Code.UNAUTHENTICATED, f"{fault}: {hint}")
        now = time.monotonic()
        left, since = self._buckets.get(tenant, (self._rate, now))
        left = min(self._rate, left + (now - since) * self._rate)
        if left < 1:
            limit = f"{self._rate:g} requests a second (GRAPHKILN_MAX_RATE)"
            raise GraphkilnError(Code.RATE_LIMITED, f"over the limit of {limit}")
        self._buckets[tenant] = left - 1, now
        return tenant


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
