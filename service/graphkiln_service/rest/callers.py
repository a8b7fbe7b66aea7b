"""What routes depend on: the core, and the caller's tenant."""

from typing import Annotated

from fastapi import Depends, Request

from graphkiln_service.core.operations import Core


async def core_of(request: Request) -> Core:
    core: Core = request.app.state.core
    return core


async def tenant_of(request: Request) -> str:
    return await (await core_of(request)).gate.admit(request.headers.get("authorization"))


TheCore = Annotated[Core, Depends(core_of)]
Tenant = Annotated[str, Depends(tenant_of)]
