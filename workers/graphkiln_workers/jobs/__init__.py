"""What API processes and workers tell each other through Redis: jobs, queues and who is there."""
