"""What happens round every REST request. It is plain ASGI, which costs next to nothing."""

import asyncio
import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln_service.auth.gate import begin_request
from graphkiln_service.core.operations import Core
from graphkiln_service.core.stalls import unless_stalled
from graphkiln_service.rest import problems

log = logging.getLogger(__name__)


class Front:
    """Gives the request an id, keeps other sites out, and ends an answer that cannot go on."""

    def __init__(self, app: ASGIApp, core: Core, stall_seconds: float) -> None:
        self._app, self._core, self._stall = app, core, stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        id, has_begun = begin_request(headers.get(b"x-request-id")), False

        has_body, has_stalled = True, False

        async def receiving() -> Message:
            nonlocal has_body, has_stalled
            if not has_body:  # This only waits for the caller to hang up.
                return await receive()
            has_stalled = True
            message = await unless_stalled(receive(), self._stall)
            has_stalled, has_body = False, message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id.encode())]
                if has_stalled:
                    message["headers"].append((b"connection", b"close"))
                has_begun = True
            await send(message)

        try:
            self._core.gate.check_browser(headers.get(b"host", ""), headers.get(b"origin"))
        except GraphkilnError as error:
            await problems.respond(self._core.refuse(error), scope["path"])(scope, receive, sending)
            return
        try:
            await self._app(scope, receiving, sending)
        except asyncio.CancelledError:  # The grace of a shutdown is over.
            if not has_begun:
                closing = GraphkilnError(Code.UNAVAILABLE, "the service is shutting down")
                answer = problems.respond(closing, scope["path"], {"Connection": "close"})
                await answer(scope, receive, sending)
        except Exception as error:
            if not has_begun:
                raise
            # The connection is closed, and the caller sees a body that is too short.
            log.warning("an answer was cut short: %s", one_line(error.__cause__ or error))
