"""What routes depend on: the core, and the caller's tenant."""

from typing import Annotated

from fastapi import Depends, Request

from graphkiln_service.core import Core


async def _core(request: Request) -> Core:
    core: Core = request.app.state.core
    return core


async def _tenant(request: Request) -> str:
    return await (await _core(request)).gate.admit(request.headers.get("authorization"))


TheCore = Annotated[Core, Depends(_core)]
Tenant = Annotated[str, Depends(_tenant)]
