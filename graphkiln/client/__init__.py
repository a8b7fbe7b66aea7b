"""The clients of a service, over REST and gRPC."""
