"""The REST routes for hosted sessions: their names, and the Open Inference Protocol."""

from typing import Any

from fastapi import APIRouter, Request, Response

from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.protocol.wire import BindRequest, NamedModel, NamedModelList
from graphkiln_service.core import hosted
from graphkiln_service.rest import bodies, inference, schema
from graphkiln_service.rest.callers import Tenant, TheCore
from graphkiln_workers.hosting.http_bodies import InferRequest

names = APIRouter(prefix="/v1/models", tags=["models"], responses=schema.PROBLEMS)
server = APIRouter(prefix="/v2", tags=["inference"], responses=schema.PROBLEMS)
_model = APIRouter()


@names.get("")
async def list_models(core: TheCore, tenant: Tenant) -> NamedModelList:
    """List the names that are bound."""
    return NamedModelList(models=await core.hosted.all(tenant))


@names.put("/{name}", openapi_extra=schema.json_body(BindRequest))
async def bind_model(core: TheCore, tenant: Tenant, name: str, request: Request) -> NamedModel:
    """Host a compilation under a name, in place of whatever had it unless `only_if_free`."""
    asked = BindRequest.parse(await bodies.json_body(request))
    return await core.hosted.bind(tenant, name, asked.compilation, replace=not asked.only_if_free)


@names.get("/{name}")
async def get_model(core: TheCore, tenant: Tenant, name: str) -> NamedModel:
    """Read what a name is bound to."""
    return await core.hosted.get(tenant, name)


@names.delete("/{name}", status_code=204)
async def delete_model(core: TheCore, tenant: Tenant, name: str) -> None:
    """Remove a name. Its files can then be evicted."""
    await core.names.delete(tenant, name)


@server.get("")
async def server_metadata() -> dict[str, Any]:
    """The server's name, version and extensions."""
    found = hosted.SERVER
    return {"name": found.name, "version": found.version, "extensions": list(found.extensions)}


@server.get("/health/live")
async def server_live() -> dict[str, bool]:
    """As `/healthz`."""
    return {"live": True}


@server.get("/health/ready")
async def server_ready(core: TheCore) -> dict[str, bool]:
    """As `/readyz`."""
    await core.check_ready()
    return {"ready": True}


def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))


@_model.get("")
async def model_metadata(
    core: TheCore, tenant: Tenant, model: str, request: Request
) -> dict[str, Any]:
    """The inputs and outputs of a model, by its name or its compilation's id."""
    found = await core.hosted.metadata(tenant, model, _version(request))
    inputs, outputs = (
        [{"name": each.name, "datatype": each.datatype, "shape": list(each.shape)} for each in ends]
        for ends in (found.inputs, found.outputs)
    )
    about = {"name": model, "versions": list(found.versions), "platform": found.platform}
    return {**about, "inputs": inputs, "outputs": outputs}


@_model.get("/ready")
async def model_ready(
    core: TheCore, tenant: Tenant, model: str, request: Request
) -> dict[str, Any]:
    """Open the model's session if it is not warm, and answer 200 once it is."""
    await core.hosted.metadata(tenant, model, _version(request))
    return {"name": model, "ready": True}


@_model.get("/config")
async def model_config(
    core: TheCore, tenant: Tenant, model: str, request: Request
) -> dict[str, Any]:
    """The same as the metadata, in the form of Triton's model configuration."""
    config = await core.hosted.config(tenant, model, _version(request))

    def spelled(each: Any) -> dict[str, Any]:
        data_type = pb.ModelConfigResponse.DataType.Name(each.data_type)
        return {"name": each.name, "data_type": data_type, "dims": list(each.dims)}

    about = {"name": model, "platform": config.platform, "max_batch_size": config.max_batch_size}
    return {
        **about,
        "input": [*map(spelled, config.input)],
        "output": [*map(spelled, config.output)],
    }


@_model.post("/infer", openapi_extra=schema.json_body(InferRequest))
async def infer(core: TheCore, tenant: Tenant, model: str, request: Request) -> Response:
    """Run the model. For binary tensors, `Inference-Header-Content-Length` is the JSON's length."""
    return await inference.answer(core.hosted, tenant, model, _version(request), request)


server.include_router(_model, prefix="/models/{model}")
server.include_router(_model, prefix="/models/{model}/versions/{version}", include_in_schema=False)
