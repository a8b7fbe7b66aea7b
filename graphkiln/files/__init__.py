"""The caller's side of a compile, local or remote: samples going in, and the result coming out."""
