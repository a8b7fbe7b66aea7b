#include "cpu.h"

#include <stdatomic.h>

#ifdef __x86_64__
#include <cpuid.h>

// The library has refused a CPU without AVX2, so leaf 7 and `xgetbv` exist.
static Extensions ask_cpu(void) {
    const unsigned avx512_state = 0xe6;
    unsigned state = 0;
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    __asm__ volatile("xgetbv" : "=a"(state), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    const bool is_wide = (b & bit_AVX512F) && (state & avx512_state) == avx512_state;
    const bool vnni_512 = is_wide && (c & bit_AVX512VNNI);
    const bool has_more = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d);
    return (Extensions){.vnni_512 = vnni_512,
                        .vnni_256 = has_more && (a & bit_AVXVNNI),
                        .bf16_512 = has_more && is_wide && (a & bit_AVX512BF16)};
}

#else
#include <sys/auxv.h>

static Extensions ask_cpu(void) {
    return (Extensions){.dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP};
}
#endif

// In a virtual machine, asking the CPU takes as long as a small matmul.
Extensions cpu_extensions(void) {
    static _Atomic(Extensions) found;
    static atomic_bool is_found;
    if (!is_found) {
        found = ask_cpu();
        is_found = true;
    }
    return found;
}
