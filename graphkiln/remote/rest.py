"""The client's transport over REST."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.remote.digests import CHUNK_SIZE
from graphkiln.remote.transport import PATIENCE_SECONDS, is_loopback
from graphkiln.remote.wire import Compilation, CompileRequest, Problem, Target, TargetList


class RestTransport:
    def __init__(self, url: str) -> None:
        parsed = httpx.URL(url)
        self._name = f"{parsed.scheme}://{parsed.netloc.decode()}"
        self._http = httpx.Client(
            base_url=parsed,
            timeout=PATIENCE_SECONDS,
            # With a transport of its own, httpx ignores proxies but keeps the trusted certificates.
            transport=httpx.HTTPTransport() if is_loopback(parsed.host) else None,
        )

    def find_missing(self, digests: Sequence[str]) -> list[str]:
        missing = []
        for digest in digests:
            with self._request("HEAD", f"/v1/blobs/{digest}", also_fine=404) as response:
                if response.status_code == 404:
                    missing.append(digest)
        return missing

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None:
        with self._request("PUT", f"/v1/blobs/{digest}", content=chunks) as response:
            response.read()

    def download(self, digest: str) -> Iterator[bytes]:
        with self._request("GET", f"/v1/blobs/{digest}") as response:
            yield from response.iter_bytes(CHUNK_SIZE)

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation:
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        body = request.model_dump()
        return self._compilation("POST", "/v1/compilations", wait, json=body, headers=headers)

    def get(self, id: str, wait: float = 0) -> Compilation:
        return self._compilation("GET", f"/v1/compilations/{quote(id, safe='')}", wait)

    def cancel(self, id: str) -> Compilation:
        return self._compilation("POST", f"/v1/compilations/{quote(id, safe='')}/cancel")

    def targets(self) -> list[Target]:
        with self._request("GET", "/v1/targets") as response:
            try:
                return TargetList.model_validate_json(response.read()).targets
            except ValidationError:
                raise self._foreign(response) from None

    def close(self) -> None:
        self._http.close()

    def _compilation(self, method: str, path: str, wait: float = 0, **details: Any) -> Compilation:
        if wait:
            details.update(params={"wait": wait}, timeout=wait + PATIENCE_SECONDS)
        with self._request(method, path, **details) as response:
            try:
                return Compilation.model_validate_json(response.read())
            except ValidationError:
                raise self._foreign(response) from None

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, also_fine: int | None = None, **details: Any
    ) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **details) as response:
                if not response.is_success and response.status_code != also_fine:
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            message = f"no answer from the service at {self._name}: {one_line(error)}"
            raise GraphkilnError(Code.UNAVAILABLE, message) from None

    def _refusal(self, response: httpx.Response) -> GraphkilnError:
        try:
            problem = Problem.model_validate_json(response.read())
        except ValidationError:
            return self._foreign(response)
        return GraphkilnError(problem.code, problem.detail)

    def _foreign(self, response: httpx.Response) -> GraphkilnError:
        """Explain an answer that is not ours: a gateway's, or another program's."""
        status = response.status_code
        if status in (502, 503, 504):
            return GraphkilnError(Code.UNAVAILABLE, f"{self._name} is unavailable (HTTP {status})")
        message = f"{self._name} did not answer as a graphkiln service does (HTTP {status})"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
