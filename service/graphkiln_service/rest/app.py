"""The FastAPI application."""

from fastapi import FastAPI

from graphkiln.version import __version__
from graphkiln_service.core.operations import Core
from graphkiln_service.rest import hosted, problems, routes, schema, storage
from graphkiln_service.web import routes as web


def create_app(core: Core) -> FastAPI:
    app = FastAPI(
        title="graphkiln",
        summary="Compile ONNX models into verified graphs and ONNX Runtime sessions.",
        version=__version__,
        # FastAPI's own pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.core = core
    for router in (routes.router, storage.router, hosted.names, hosted.server, web.router):
        app.include_router(router)
    problems.install(app, core)
    schema.complete(app)
    return app
