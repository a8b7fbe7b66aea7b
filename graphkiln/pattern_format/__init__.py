"""Users' patterns as data: their schema, their checks, and the files that hold them."""
