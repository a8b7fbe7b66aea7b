"""From the portable graph to a session."""
