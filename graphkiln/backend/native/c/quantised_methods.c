// The instructions that multiply quads, and which of them this CPU has.
//
// They are written in assembly, which keeps their order and needs no compiler flag. Those that the
// library's instruction set does not promise are only reached through `dot_product_method`.
#include "cpu.h"
#include "quantised_integers.h"

#define PARTS 1
#define RIGHT(quads, part) (quads)
#define TOTAL(sums) (sums)

#ifdef __x86_64__
// `instructions` may overwrite %1.
#define WITH_SPARE(instructions, sums, right, ...)                                                 \
    do {                                                                                           \
        typeof(sums) spare;                                                                        \
        __asm__ volatile(instructions                                                              \
                         : "+x"(sums), "=&x"(spare)                                                \
                         : "x"(right), __VA_ARGS__                                                 \
                         : "memory");                                                              \
    } while (0)

#define METHOD VNNI_512_METHOD
#define TARGET __attribute__((target("avx512f,avx512vnni")))
#define WIDTH 16
#define PANELS 4
#define STEP(sums, right, left)                                                                    \
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left) : "memory")
#include "quantised_tile.h"
#undef TARGET
#undef WIDTH
#undef PANELS

#define TARGET
#define WIDTH 8
#define PANELS 1

#define METHOD VNNI_256_METHOD
#define STEP(sums, right, left)                                                                    \
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0"                                                 \
                     : "+x"(sums)                                                                  \
                     : "x"(right), "x"(left)                                                       \
                     : "memor"                                                                     \
                       "y")
#include "quantised_tile.h"

typedef int16_t Halves __attribute__((ext_vector_type(16)));

static const Halves ONES = 1;

#define METHOD NARROW_METHOD
#define STEP(sums, right, left)                                                                    \
    WITH_SPARE("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0", sums, right,       \
               "x"(left), "m"(ONES))
#include "quantised_tile.h"

#undef TOTAL
#define TOTAL(sums) BITS(typeof(sums), __builtin_ia32_pmaddwd256(BITS(Halves, sums), ONES))
#define METHOD RUNS_METHOD
#define STEP(sums, right, left)                                                                    \
    WITH_SPARE("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0", sums, right, "x"(left))
#include "quantised_tile.h"

typedef uint16_t Pairs __attribute__((ext_vector_type(16)));

// The even or the odd bytes, in 16 bits each. The mask would take a register that the tile needs.
INLINE Pairs alternate_bytes(Pairs bytes, bool are_odd) {
    static const Pairs LOW_BYTES = UINT8_MAX;
    if (are_odd) {
        return bytes >> 8;
    }
    __asm__("vpand %1, %0, %0" : "+x"(bytes) : "m"(LOW_BYTES));
    return bytes;
}

#undef PARTS
#undef RIGHT
#undef TOTAL
#define PARTS 2
#define RIGHT(quads, part) BITS(typeof(quads), alternate_bytes(BITS(Pairs, quads), part))
#define TOTAL(sums) (sums)
#define METHOD WIDENED_METHOD
#define STEP(sums, right, left)                                                                    \
    WITH_SPARE("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0", sums, right, "x"(left))
#include "quantised_tile.h"

Method dot_product_method(void) {
    const Extensions has = cpu_extensions();
    return has.vnni_512 ? VNNI_512_METHOD : has.vnni_256 ? VNNI_256_METHOD : NULL;
}

#else
#define WIDTH 4
#define PANELS 1

#define METHOD UDOT_METHOD
#define TARGET __attribute__((target("dotprod")))
#define STEP(sums, right, left)                                                                    \
    __asm__ volatile("udot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(right), "w"(left) : "memory")
#include "quantised_tile.h"
#undef TARGET

#define METHOD WIDENING_METHOD
#define TARGET
#define STEP(sums, right, left)                                                                    \
    do {                                                                                           \
        typeof(sums) low;                                                                          \
        typeof(sums) high;                                                                         \
        __asm__ volatile("umull %1.8h, %3.8b, %4.8b\n umull2 %2.8h, %3.16b, %4.16b\n"              \
                         "uaddlp %1.4s, %1.8h\n uaddlp %2.4s, %2.8h\n"                             \
                         "addp %1.4s, %1.4s, %2.4s\n add %0.4s, %0.4s, %1.4s"                      \
                         : "+w"(sums), "=&w"(low), "=&w"(high)                                     \
                         : "w"(right), "w"(left)                                                   \
                         : "memory");                                                              \
    } while (0)
#include "quantised_tile.h"

Method dot_product_method(void) {
    return cpu_extensions().dot_product ? UDOT_METHOD : WIDENING_METHOD;
}
#endif
