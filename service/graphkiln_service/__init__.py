"""One core, with thin REST and gRPC front ends over it."""
