// Stands in for `cpu.c`. With PLAIN_CPU in the environment, the CPU has no extensions.
#include <stdlib.h>

#define cpu_extensions real_extensions
#include "cpu.c"
#undef cpu_extensions

Extensions cpu_extensions(void) {
    return getenv("PLAIN_CPU") ? (Extensions){0} : real_extensions();
}
