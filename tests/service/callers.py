"""The client's transports, extended to the whole API, so that one test can run over both."""

import contextlib
import hashlib
from urllib.parse import urlsplit

from graphkiln.client.rest import RestTransport
from graphkiln.client.rpc import GrpcTransport
from graphkiln.protocol import messages
from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln.protocol.wire import Compilation, CompilationPage, CompileRequest
from tests.service import models
from tests.service.harness import eventually

WAIT = 120


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Caller:
    def put(self, data):
        pieces = [data[start : start + 700_000] for start in range(0, len(data), 700_000)]
        self.upload(digest_of(data), iter(pieces))
        return digest_of(data)

    def fetch(self, digest):
        return b"".join(self.download(digest))

    def request(self, model, files=None, samples=(), **options):
        """Upload the files of a request, and return it."""
        return CompileRequest(
            model=self.put(model),
            files={path: self.put(data) for path, data in (files or {}).items()},
            samples=[self.put(sample) for sample in samples],
            options=options,
        )

    def compile(self, model, **details):
        return self.submit(self.request(model, **details), WAIT)

    def start_endless(self):
        """Start a compile that never ends, and return it once it is in its child process."""
        id = self.submit(self.request(models.endless())).id
        eventually(lambda: self.get(id).stage not in (None, "fetch"), "the compile runs")
        return self.get(id)

    @contextlib.contextmanager
    def busy(self):
        """Keep the service's one worker occupied, so that other jobs stay queued."""
        blocker = self.start_endless()
        try:
            yield blocker
        finally:
            self.cancel(blocker.id)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class RestCaller(Caller, RestTransport):
    def __init__(self, service):
        super().__init__(service.rest_url)

    def page(self, size=None, token=None):
        query = {"page_size": size, "page_token": token}
        query = {name: value for name, value in query.items() if value is not None}
        with self._request("GET", "/v1/compilations", params=query) as response:
            return CompilationPage.model_validate_json(response.read())

    def watch(self, id):
        with self._request("GET", f"/v1/compilations/{id}/events") as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            for line in response.iter_lines():
                if line.startswith("data: "):
                    yield Compilation.model_validate_json(line.removeprefix("data: "))

    def delete(self, id):
        with self._request("DELETE", f"/v1/compilations/{id}") as response:
            assert response.status_code == 204


class GrpcCaller(Caller, GrpcTransport):
    def __init__(self, service):
        address = urlsplit(service.grpc_url)
        super().__init__(address.hostname, address.port)

    def page(self, size=None, token=None):
        with self._errors():
            request = pb.ListCompilationsRequest(page_size=size, page_token=token)
            page = self._stub.ListCompilations(request)
        return CompilationPage(
            compilations=[messages.decode_compilation(found) for found in page.compilations],
            next_page_token=page.next_page_token or None,
        )

    def watch(self, id):
        with self._errors():
            for message in self._stub.WatchCompilation(pb.WatchCompilationRequest(id=id)):
                yield messages.decode_compilation(message)

    def delete(self, id):
        with self._errors():
            self._stub.DeleteCompilation(pb.DeleteCompilationRequest(id=id))
