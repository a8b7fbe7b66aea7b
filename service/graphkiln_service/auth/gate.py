"""Who is calling, and whether they may: keys, hosts and origins, and the rate of requests."""

import re
import secrets
import time
from urllib.parse import urlsplit

from graphkiln.client.transport import is_loopback
from graphkiln.errors import Code, GraphkilnError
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
        self._address, self._is_local = address, is_loopback(address)
        self._hosts = {name.strip().lower() for name in settings.allowed_hosts.split(",")} - {""}
        self._buckets: dict[str, tuple[float, float]] = {}

    async def needs_keys(self) -> bool:
        return not self._no_auth and (not self._is_local or bool(await self._keys.all()))

    async def check_settings(self) -> None:
        if await self.needs_keys() and not await self._keys.all():
            raise GraphkilnError(
                Code.INVALID_SETTINGS,
                f"others can reach {self._address}, and there are no API keys: make one with "
                "`graphkiln keys add TENANT`, or let anyone in with --no-auth",
            )

    def check_browser(self, host: str, origin: str | None) -> None:
        """Keep out other sites' pages, which can send to any address or point their name at it."""
        name = _host_name(f"//{host}")
        if self._is_local and not is_loopback(name) and name not in self._hosts:
            message = f"the Host {host[:100]!r} is not this service's (GRAPHKILN_ALLOWED_HOSTS)"
            raise GraphkilnError(Code.FORBIDDEN, message)
        is_own = origin is None or origin.partition("://")[2].lower() == host.lower()
        if not is_own and _host_name(origin or "") not in self._hosts:
            raise GraphkilnError(Code.FORBIDDEN, "the Origin is another site's, and is refused")

    async def admit(self, authorization: str | None) -> str:
        """The caller's tenant. The request counts towards its rate."""
        tenant: str | None = DEFAULT_TENANT
        if await self.needs_keys():
            scheme, _, key = (authorization or "").partition(" ")
            tenant = await self._keys.tenant_of(key.strip()) if scheme.lower() == "bearer" else None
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


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
