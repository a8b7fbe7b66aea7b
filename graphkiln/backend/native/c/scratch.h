// The memory that a kernel or one of its tasks uses while it runs.
#pragma once

#include <stdint.h>

#define CACHE_LINE 64

// Room that starts on a cache line, or null. The thread that took it releases it, newest first.
void *take_scratch(int64_t bytes);
// Null is ignored.
void release_scratch(void *room);

// Gives the pages that no thread is using back to the system.
void unmap_idle_scratch(void);
