// The size of a session's thread pool.
#pragma once

#include "ort_api.h"

// The threads that share a parallel loop of the kernel `context`, the caller among them. It takes
// as long as a thread needs to wake, so the answer is worth keeping.
int64_t measure_pool(const Slot *api, const void *context);
