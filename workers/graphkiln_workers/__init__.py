"""Blob store, cache, job records, queue and the isolated compile process."""
