"""Compile on a service, with the same call as a local compile."""

import contextlib
import functools
import math
import os
import posixpath
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from pydantic import TypeAdapter

from graphkiln.client.connect import connect
from graphkiln.client.exchange import Exchange
from graphkiln.errors import (
    Code,
    explaining,
    explaining_os,
    invalid_options,
)
from graphkiln.files import output
from graphkiln.files.samples import Sample, pack
from graphkiln.ir import sources
from graphkiln.ir.external import data_files
from graphkiln.ir.folders import Folder
from graphkiln.options import OnProgress, OptionValues
from graphkiln.protocol.identifiers import check_name
from graphkiln.protocol.wire import (
    CacheUsage,
    Compilation,
    CompileRequest,
    NamedModel,
    Pruned,
    PruneRequest,
    Target,
)
from graphkiln.report import Report
from graphkiln.runtime.host import host_isa
from graphkiln.runtime.manifest import digest_of
from graphkiln.scratch import scratch_folder

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from graphkiln.runtime.chain import Chain

T = TypeVar("T")


class RemoteReport(Report):
    """The report of a compile on a service, and the service's record of it."""

    compilation: Compilation


class _Token:
    """Something to refer to weakly."""


class Client:
    """A connection to a graphkiln service, for one call at a time.

    Args:
        url: `http://`, `https://`, `grpc://` or `grpcs://`; by default `GRAPHKILN_SERVER`.
        api_key: By default `GRAPHKILN_API_KEY`.
        ca_file: PEM certificates to trust in place of the system's; by default `GRAPHKILN_CA_FILE`.
        timeout: Seconds for each call, with its transfers and retries; by default
            `GRAPHKILN_TIMEOUT`, or else no limit.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._transport, self._link, self._timeout = connect(url, api_key, ca_file, timeout)

    def compile(
        self,
        model: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        samples: Sequence[Sample] = (),
        no_cache: bool = False,
        on_progress: OnProgress | None = None,
        **options: Unpack[OptionValues],
    ) -> RemoteReport:
        """Compile `model` on the service and write the result to `out`, whole or not at all.

        Only files that the service lacks are uploaded. With `no_cache` it compiles even if it has
        the result, which it then replaces. `on_progress` gets `upload`, `queued`, `running`, the
        phases and `download`, each perhaps many times. Raises `GraphkilnError`.
        """
        parsed = output.options_for(destination := Path(out), options)
        with (
            self._timed(),
            sources.whole(model) as source,
            scratch_folder() as scratch,
            output.installed(destination, parsed, source.first) as folder,
        ):
            graph, place, data = _files_of(source, is_bundle=parsed.emit == "bundle")
            packed = pack(samples, scratch, *source.graphs.values())
            digest = {file: _digest(file) for file in [graph, *data.values(), *packed]}
            request = CompileRequest.parse(
                {
                    "model": digest[graph],
                    "model_path": place,
                    "files": {place: digest[file] for place, file in data.items()},
                    "samples": [digest[file] for file in packed],
                    "options": parsed.model_dump(mode="json", exclude_defaults=True),
                    "no_cache": no_cache,
                    "label": Path(model).absolute().name.encode(errors="replace").decode(),
                }
            )
            exchange = Exchange(self._transport, self._link, on_progress)
            with packed.naming():
                compilation = exchange.run(request, {d: f for f, d in digest.items()}, folder)
            report = _read_report(folder, compilation)
            report.warnings += source.warnings
            return report

    def session(
        self,
        model: str | os.PathLike[str],
        *,
        samples: Sequence[Sample] = (),
        no_cache: bool = False,
        on_progress: OnProgress | None = None,
        **options: Unpack[OptionValues],
    ) -> "InferenceSession | Chain":
        """Compile `model` on the service, and open its session in this process.

        Without a `target` it takes the CPU variant on offer that suits this host. The bundle is in
        a temporary folder for as long as the session lives; to keep one, use `compile`.
        """
        from graphkiln.runtime.session import load_session

        if options.get("emit") == "graph":
            raise invalid_options("emit='graph' makes no session: use compile")
        with sources.whole(model) as source:
            if len(source.graphs) > 1:
                raise invalid_options("it has several graphs: use compile, and then load_session")
        if options.get("target", "cpu") == "cpu":
            options["target"] = _suited(self.targets())
        with contextlib.ExitStack() as cleanup:
            scratch = cleanup.enter_context(scratch_folder())
            bundle = Path(scratch, "b")
            self.compile(
                model,
                bundle,
                samples=samples,
                no_cache=no_cache,
                on_progress=on_progress,
                **options,
            )
            session = load_session(bundle)
            # A finaliser of the session itself would run while its files are still mapped, when
            # Windows cannot delete them. Attributes are released in order, so this one goes last.
            last = vars(session)["_graphkiln_folder"] = _Token()
            weakref.finalize(last, cleanup.pop_all().close)
        return session

    def bind(self, name: str, compilation: str) -> NamedModel:
        """Host the compilation with this id under `name`, in place of whatever had that."""
        check_name(name)
        return self._call(lambda: self._transport.bind(name, compilation))

    def targets(self) -> list[Target]:
        """The targets that the service's running workers offer."""
        return self._call(self._transport.targets)

    def cache(self) -> CacheUsage:
        """How much this caller's tenant has stored on the service."""
        return self._call(self._transport.cache)

    def prune(self, *, max_bytes: int | str | None = None, max_age: float | None = None) -> Pruned:
        """Remove the tenant's least recently used entries. With `max_bytes=0` that is all."""
        request = PruneRequest.parse({"max_bytes": max_bytes, "max_age": max_age})
        return self._call(lambda: self._transport.prune(request))

    def purge(self, model: str | os.PathLike[str]) -> Pruned:
        """Remove a model, given as a file or a digest, with its uploads, samples and results."""
        if isinstance(model, str) and model.startswith("sha256:"):
            digests = [model]
        else:
            # A client sends what is in a zip. A form or the page sends the zip itself.
            with sources.whole(model) as source:
                files = {*source.graphs.values(), Path(model)}
                digests = [_digest(file) for file in files if not file.is_dir()]
        removed = Counter[str]()
        for digest in digests:
            request = PruneRequest.parse({"model": digest})
            removed.update(dict(self._call(functools.partial(self._transport.prune, request))))
        return Pruned(**removed)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._link.deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            yield
        finally:
            self._link.deadline = math.inf

    def _call(self, action: Callable[[], T]) -> T:
        with self._timed():
            return self._link.retrying(action)


def _files_of(source: Folder, *, is_bundle: bool) -> tuple[Path, str, dict[str, Path]]:
    """The `model`, the `model_path` and the `files` of a request."""
    if source.is_plain or not is_bundle:
        data = data_files(graph := source.sole())
        return graph, "", {posixpath.normpath(place): file for place, file in data.items()}
    files, place = source.files(), source.place(source.first)
    return files.pop(place), place, files


def _suited(targets: Sequence[Target]) -> str:
    """A variant that this host opens as it is; or else the one that needs no particular CPU."""
    import onnxruntime

    offered = {
        (target.name, target.fingerprint.get("onnxruntime") == onnxruntime.__version__)
        for target in targets
    }
    if (own := f"cpu:{host_isa()}", True) in offered:
        return own
    return "cpu:generic" if any(name == "cpu:generic" for name, _ in offered) else "cpu"


def _digest(path: Path) -> str:
    with explaining_os(Code.INVALID_MODEL, f"cannot read {path.name!r}"):
        return digest_of(path)


def _read_report(folder: Path, compilation: Compilation) -> RemoteReport:
    what = "the result has no readable report.json"
    with explaining(Code.INVALID_RESPONSE, what, OSError, ValueError):
        fields = TypeAdapter(dict[str, Any]).validate_json((folder / "report.json").read_bytes())
        return RemoteReport.model_validate({**fields, "compilation": compilation})
