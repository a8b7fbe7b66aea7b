"""Running as a program: signals, the log, background tasks, scratch space and children."""
