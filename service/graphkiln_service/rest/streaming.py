"""A download that lets go of its buffers and its file as soon as the caller has gone."""

import asyncio

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send


class Transfer(StreamingResponse):
    """Starlette would cancel the stream, whose frames then live until a full garbage collection."""

    async def __call__(self, _: Scope, receive: Receive, send: Send) -> None:
        hang_up = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            async for chunk in self.body_iterator:
                if hang_up.done():
                    return
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            hang_up.cancel()
            del self.body_iterator
