"""One compile from start to end: its context, its steps, and writing the bundle."""
