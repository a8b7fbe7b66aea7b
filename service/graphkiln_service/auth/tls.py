"""The service's certificate, for both front ends."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from graphkiln.errors import Code, GraphkilnError, explaining
from graphkiln_service.settings import ServiceSettings


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path

    @classmethod
    def of(cls, settings: ServiceSettings) -> "Certificate | None":
        """The one that the settings name, checked now so that a fault in it is explained."""
        if settings.tls_cert is None and settings.tls_key is None:
            return None
        if settings.tls_cert is None or settings.tls_key is None:
            raise GraphkilnError(Code.INVALID_SETTINGS, "TLS needs both --tls-cert and --tls-key")
        files = f"{str(settings.tls_cert)!r} and {str(settings.tls_key)!r}"
        what = f"{files} must be a PEM certificate and its unencrypted key"
        with explaining(Code.INVALID_SETTINGS, what, OSError):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
        return cls(settings.tls_cert, settings.tls_key)

    def for_grpc(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key.read_bytes(), self.chain.read_bytes())])
