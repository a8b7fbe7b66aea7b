"""What a compile request must be, and what makes two of them the same."""

from collections.abc import Sequence

from graphkiln import paths
from graphkiln.errors import invalid_request
from graphkiln.options import Options
from graphkiln.protocol.wire import CompileRequest
from graphkiln_workers.compile.attempt import MODEL_NAME
from graphkiln_workers.jobs.records import Idempotency, Spec
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.process import logs
from graphkiln_workers.store import names

_MAX_IDEMPOTENCY_KEY = 255


def spec_for(tenant: str, request: CompileRequest, options: Options, offer: Offer) -> Spec:
    """The job that these workers would do for a request."""
    options = options.model_copy(update={"target": offer.target})
    resolved = options.model_dump(mode="json", exclude_defaults=True)
    return Spec(
        key=cache_key(tenant, request, options, offer),
        queue=offer.queue,
        request=request.model_copy(update={"options": resolved}),
        request_id=logs.request_id.get(),
    )


def cache_key(tenant: str, request: CompileRequest, options: Options, offer: Offer) -> str:
    """Name all that decides the result of a compile. `options` holds the resolved target."""
    return names.hashed(
        tenant,
        request.model,
        request.contents,
        request.samples,
        options.canonical(),
        offer.compiler_version,
        offer.fingerprint,
    )


def check_data_paths(places: Sequence[str], model_path: str) -> None:
    """Refuse paths for files that could not lie beside the model."""
    fault = paths.find_fault([*places, model_path] if model_path else places)
    if not (fault or model_path) and any(place.partition("/")[0] == MODEL_NAME for place in places):
        fault = f"the name {MODEL_NAME!r} is kept for the model itself"
    if fault:
        raise invalid_request(f"files: {fault}")


def idempotency(key: str | None, request: CompileRequest, options: Options) -> Idempotency | None:
    if not key:
        return None
    if len(key) > _MAX_IDEMPOTENCY_KEY:
        raise invalid_request(f"an idempotency key has at most {_MAX_IDEMPOTENCY_KEY} characters")
    # The target is as the caller wrote it: a retry is the same request whoever is working now.
    asked = names.hashed(
        request.model,
        request.contents,
        request.samples,
        options.canonical(),
        *["no_cache"] * request.no_cache,
    )
    return Idempotency(key, asked)
