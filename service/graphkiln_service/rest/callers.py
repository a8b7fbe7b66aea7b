"""What routes depend on: the core, and the caller's tenant."""

from typing import Annotated

from fastapi import Depends, Request

from graphkiln_service.core.operations import Core


async def core_of(request: Request) -> Core:
    core: Core = request.app.state.core
    return core


async def tenant_of(request: Request) -> str:
    gate, scope = (await core_of(request)).gate, request.scope
    # A connection that has already gone has no addresses.
    peer, own = (scope[end] or (gate.address, 0) for end in ("client", "server"))
    return await gate.admit(request.headers.get("authorization"), peer, own)


TheCore = Annotated[Core, Depends(core_of)]
Tenant = Annotated[str, Depends(tenant_of)]
