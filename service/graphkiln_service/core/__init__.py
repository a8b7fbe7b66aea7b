"""Every operation of the service, with no knowledge of HTTP or gRPC."""
