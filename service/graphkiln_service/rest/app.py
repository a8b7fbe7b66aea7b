"""The FastAPI application."""

from fastapi import FastAPI

from graphkiln.version import __version__
from graphkiln_service.core import Core
from graphkiln_service.rest import problems, routes, schema, storage


def create_app(core: Core) -> FastAPI:
    app = FastAPI(
        title="graphkiln",
        summary="Compile ONNX models into verified graphs and ONNX Runtime sessions.",
        version=__version__,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.core = core
    app.include_router(routes.router)
    app.include_router(storage.router)
    problems.install(app, core)
    schema.complete(app)
    return app
