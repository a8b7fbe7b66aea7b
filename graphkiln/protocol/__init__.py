"""What client and service say to each other: wire types and gRPC stubs."""
