"""Running as a program: signals, the log, background tasks and children."""
