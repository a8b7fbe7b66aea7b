"""What is kept: blobs by digest, and the records of results, names and uploads."""
