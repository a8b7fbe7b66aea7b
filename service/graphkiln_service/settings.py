"""The settings of `graphkiln serve`."""

from pydantic import Field

from graphkiln_workers.settings import Settings


class ServiceSettings(Settings):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    grpc_port: int = Field(default=50051, ge=0, le=65535)
    workers: int = Field(default=1, ge=0, le=64)
