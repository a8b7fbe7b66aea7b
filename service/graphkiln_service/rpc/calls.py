"""What happens round every gRPC call."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias
from urllib.parse import unquote

import grpc

from graphkiln.protocol import messages
from graphkiln_service.auth.gate import begin_request
from graphkiln_service.core.operations import Core
from graphkiln_service.status import RETRY_SECONDS, status_of

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# The details travel percent-encoded in a header, and clients refuse headers of over 8 KiB.
_MAX_DETAILS_BYTES = 2000


class Servicer:
    def __init__(self, core: Core, port: int) -> None:
        self._core, self._address = core, (core.gate.address, port)

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[str]:
        """Yield the caller's tenant, and turn any exception into the call's status."""
        given = {key: str(value) for key, value in context.invocation_metadata() or ()}
        trailer = [("x-request-id", begin_request(given.get("x-request-id")))]
        context.set_trailing_metadata(tuple(trailer))
        try:
            yield await self._core.gate.admit(
                given.get("authorization"), _peer(context), self._address
            )
        except Exception as error:
            refusal = self._core.refuse(error)
            details = refusal.message.encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
            status = status_of(refusal.code).grpc
            trailer.append((messages.CODE_KEY, refusal.code))
            if refusal.code in RETRY_SECONDS:
                trailer.append(("retry-after", str(RETRY_SECONDS[refusal.code])))
            await context.abort(status, details, tuple(trailer))


def _peer(context: Context) -> tuple[str, int]:
    """gRPC writes `ipv4:127.0.0.1:PORT` or `ipv6:%5B::1%5D:PORT`."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port)
