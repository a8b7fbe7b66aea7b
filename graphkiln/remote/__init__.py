"""Talking to a service: the wire types, the two transports, and the client over them."""
