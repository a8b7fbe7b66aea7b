"""Starting and stopping `graphkiln serve`: its folder, ports, Redis and workers."""
