"""One compile from start to end: its context, its stages, and writing the bundle."""
