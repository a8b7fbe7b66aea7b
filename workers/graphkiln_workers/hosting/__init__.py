"""Sessions that a worker keeps warm for inference.

    API process --gRPC, with the worker's token--> server --> pool --pipes--> runner process

Requests and responses are the protocol's own messages. The worker passes them on unread.
"""
