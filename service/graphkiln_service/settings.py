"""The settings of `graphkiln serve`."""

from pathlib import Path

from pydantic import ByteSize, Field

from graphkiln_workers.settings import Settings


class ServiceSettings(Settings):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    grpc_port: int = Field(default=50051, ge=0, le=65535)
    workers: int = Field(default=1, ge=0, le=64)
    no_auth: bool = False
    allowed_hosts: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    max_upload: ByteSize = Field(default=ByteSize(64 * 10**9), gt=0)
    max_inference: ByteSize = Field(default=ByteSize(256 << 20), ge=4 << 20, lt=2**31)
    stall_seconds: float = Field(default=60, gt=0, le=10**6)
    max_rate: float = Field(default=10_000, ge=1)
    cache_size: ByteSize = Field(default=ByteSize(200 * 10**9), gt=0)
    cache_reserve: ByteSize = Field(default=ByteSize(10**9), ge=0)
    cache_age: float = Field(default=30 * 24 * 3600, gt=0)
    cache_grace: float = Field(default=900, ge=0)
    cache_sweep: float = Field(default=60, gt=0, le=10**6)
