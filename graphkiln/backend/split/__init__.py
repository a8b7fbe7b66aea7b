"""Cut the portable graph into standalone files."""
