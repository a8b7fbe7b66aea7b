"""The settings that workers and the service share."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from redis.asyncio.connection import parse_url

from graphkiln.driver.resources import DEFAULT_SECONDS
from graphkiln.errors import Code, GraphkilnError, explaining_os

EMBEDDED_URL = "memory://"
_PREFIX = "GRAPHKILN_"


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "graphkiln"


class Settings(BaseSettings):
    """Each comes from a flag, else from the variable `GRAPHKILN_<NAME>`, else from its default."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    redis_url: str | None = Field(default=None, repr=False)
    data_dir: Path = Field(default_factory=_default_data_dir)
    store_url: str | None = Field(default=None, pattern=r"^s3://[^/@\s]+(/\S*)?$")
    log_format: Literal["json", "text"] | None = None
    drain_seconds: float = Field(default=25, ge=0)
    max_queue: int = Field(default=10_000, gt=0)
    max_nodes: int = Field(default=5_000_000, gt=0)
    max_nesting: int = Field(default=64, gt=0)
    max_tensor_size: ByteSize = Field(default=ByteSize(64 * 10**9), gt=0)
    compile_timeout: float = Field(default=DEFAULT_SECONDS, gt=0)
    compile_memory: ByteSize | None = Field(default=None, gt=0)
    session_host: str = Field(default="127.0.0.1", min_length=1)
    session_port: int = Field(default=0, ge=0, le=65535)
    session_memory: ByteSize | None = Field(default=None, gt=0)
    inference_timeout: float = Field(default=300, gt=0)
    record_ttl: int = Field(default=24 * 3600, gt=0)
    worker_grace: int = Field(default=300, gt=0)

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("redis_url")
    @classmethod
    def _redis_can_read(cls, url: str | None) -> str | None:
        if url not in (None, EMBEDDED_URL):
            try:
                parse_url(url)
            except ValueError:
                # The library's message could quote a password.
                raise ValueError("write redis://HOST:PORT, rediss://... or unix://PATH") from None
        return url

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the settings, raising `invalid_settings`. A flag that is None was not given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            faults = "; ".join(
                f"setting {fault['loc'][0]} ({_PREFIX}{str(fault['loc'][0]).upper()}): "
                + fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()
            )
            raise GraphkilnError(Code.INVALID_SETTINGS, faults) from None

    def as_environment(self) -> dict[str, str]:
        """The shared settings as variables, which unlike arguments other users cannot read."""
        values = self.model_dump(include=set(Settings.model_fields), exclude_none=True)
        return {_PREFIX + name.upper(): str(value) for name, value in values.items()}

    def folder(self, name: str = "") -> Path:
        """Return a folder of the data folder.

        What is made here is private. One that is there already may be the user's, and keeps its
        mode, so whatever is put in it must be private itself.
        """
        what = f"cannot use {str(self.data_dir)!r} as the data folder"
        with explaining_os(Code.INVALID_SETTINGS, what):
            for folder in (self.data_dir, self.data_dir / name):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.data_dir / name
