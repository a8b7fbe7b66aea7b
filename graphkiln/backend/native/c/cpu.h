// The instructions that this CPU has beyond those that the library was built for.
#pragma once

#include <stdbool.h>

typedef struct {
    // x86's dot products of integers, in vectors of 512 and of 256 bits.
    bool vnni_512;
    bool vnni_256;
    // That of bfloat16, in 512 bits.
    bool bf16_512;
    // Arm's dot product of bytes.
    bool dot_product;
} Extensions;

Extensions cpu_extensions(void);
