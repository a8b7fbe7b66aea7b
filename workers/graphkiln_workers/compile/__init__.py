"""Running one compile in a child process, within limits."""
