"""The client's transport over REST."""

import contextlib
import functools
import ssl
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from graphkiln.client.transport import LONG_SECONDS, PATIENCE_SECONDS, Link, is_loopback, no_answer
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol.digests import CHUNK_SIZE
from graphkiln.protocol.wire import (
    Blob,
    CacheUsage,
    Compilation,
    CompileRequest,
    NamedModel,
    Problem,
    Pruned,
    PruneRequest,
    Target,
    TargetList,
    Upload,
)

M = TypeVar("M", bound=BaseModel)

_BY_STATUS = {401: Code.UNAUTHENTICATED, 403: Code.FORBIDDEN, 429: Code.RATE_LIMITED}


class RestTransport:
    def __init__(self, url: str, link: Link | None = None) -> None:
        link = self._link = link or Link()
        trusted = ssl.create_default_context(cafile=link.ca_file) if link.ca_file else True
        parsed = httpx.URL(url)
        self._name = f"{parsed.scheme}://{parsed.netloc.decode()}"
        self._http = httpx.Client(
            base_url=parsed,
            headers={"Authorization": f"Bearer {link.api_key}"} if link.api_key else {},
            verify=trusted,
            # With a transport of its own, httpx ignores proxies but keeps the trusted certificates.
            transport=httpx.HTTPTransport(verify=trusted) if is_loopback(parsed.host) else None,
        )

    def find_missing(self, digests: Sequence[str]) -> list[str]:
        def is_missing(digest: str) -> bool:
            with self._request("HEAD", f"/v1/blobs/{digest}", also_fine=404) as response:
                return response.status_code == 404

        # Each is retried alone, or a long list would never get past a rate limit.
        return [d for d in digests if self._link.retrying(functools.partial(is_missing, d))]

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None:
        with self._request("PUT", f"/v1/blobs/{digest}", content=chunks) as response:
            response.read()

    def upload_status(self, digest: str) -> Upload:
        return self._answer(Upload, "GET", f"/v1/uploads/{digest}")

    def upload_part(self, digest: str, part: int, size: int, chunks: Iterable[bytes]) -> None:
        details: dict[str, Any] = {"content": chunks, "headers": {"Content-Length": str(size)}}
        with self._request("PUT", f"/v1/uploads/{digest}/{part}", **details) as response:
            response.read()

    def finish_upload(self, digest: str, parts: int) -> None:
        path = f"/v1/uploads/{digest}"
        self._answer(Blob, "POST", path, seconds=LONG_SECONDS, params={"parts": parts})

    def download(self, digest: str, offset: int = 0) -> Iterator[bytes]:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with self._request("GET", f"/v1/blobs/{digest}", headers=headers) as response:
            unwanted = 0 if response.status_code == 206 else offset  # A gateway may ignore ranges.
            for chunk in response.iter_bytes(CHUNK_SIZE):
                yield chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation:
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        body = request.model_dump(exclude_defaults=True)
        return self._compilation("POST", "/v1/compilations", wait, json=body, headers=headers)

    def get(self, id: str, wait: float = 0) -> Compilation:
        return self._compilation("GET", f"/v1/compilations/{quote(id, safe='')}", wait)

    def cancel(self, id: str) -> Compilation:
        return self._compilation("POST", f"/v1/compilations/{quote(id, safe='')}/cancel")

    def targets(self) -> list[Target]:
        return self._answer(TargetList, "GET", "/v1/targets").targets

    def cache(self) -> CacheUsage:
        return self._answer(CacheUsage, "GET", "/v1/cache", seconds=LONG_SECONDS)

    def prune(self, request: PruneRequest) -> Pruned:
        body = request.model_dump(mode="json")
        return self._answer(Pruned, "POST", "/v1/cache/prune", seconds=LONG_SECONDS, json=body)

    def bind(self, name: str, compilation: str) -> NamedModel:
        path = f"/v1/models/{quote(name, safe='')}"
        return self._answer(NamedModel, "PUT", path, json={"compilation": compilation})

    def close(self) -> None:
        self._http.close()

    def _compilation(self, method: str, path: str, wait: float = 0, **details: Any) -> Compilation:
        if wait:
            details.update(params={"wait": wait}, seconds=wait + PATIENCE_SECONDS)
        return self._answer(Compilation, method, path, **details)

    def _answer(self, kind: type[M], method: str, path: str, **details: Any) -> M:
        with self._request(method, path, **details) as response:
            try:
                return kind.model_validate_json(response.read())
            except ValidationError:
                raise self._foreign(response) from None

    @contextlib.contextmanager
    def _request(
        self,
        method: str,
        path: str,
        also_fine: int | None = None,
        seconds: float = PATIENCE_SECONDS,
        **details: Any,
    ) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                method, path, timeout=self._link.seconds(seconds), **details
            ) as response:
                self._link.has_answered = True
                if not response.is_success and response.status_code != also_fine:
                    self._link.heed(response.headers.get("retry-after", ""))
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise no_answer(self._name, one_line(error)) from None

    def _refusal(self, response: httpx.Response) -> GraphkilnError:
        try:
            problem = Problem.model_validate_json(response.read())
        except ValidationError:
            return self._foreign(response)
        return GraphkilnError(problem.code, problem.detail)

    def _foreign(self, response: httpx.Response) -> GraphkilnError:
        """Explain an answer that is not ours: a gateway's, or another program's."""
        status = response.status_code
        if code := _BY_STATUS.get(status):  # The answer to HEAD has no body to say more.
            return GraphkilnError(code, f"{self._name} refused the request (HTTP {status})")
        if status in (502, 503, 504):
            return GraphkilnError(Code.UNAVAILABLE, f"{self._name} is unavailable (HTTP {status})")
        message = f"{self._name} did not answer as a graphkiln service does (HTTP {status})"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
