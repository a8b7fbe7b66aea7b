"""Sessions that a worker keeps warm for inference.

    API process --gRPC, with the worker's token--> server --> pool --pipes--> runner process

Only the runner reads a REST body or prints an answer, as that can take seconds and gigabytes. The
API process and the worker pass them on unread. A hang-up travels the same way, and stops the run.
"""
