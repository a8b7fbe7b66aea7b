// Print one core's peak rate of float32 operations a second, from fused multiply-adds in registers.

#include <stdio.h>
#include <time.h>

// Enough independent sums to hide the latency of every unit, and few enough for the registers.
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 24 };
#else
enum { LANES = 4, SUMS = 12 };
#endif
enum { STEPS = 1000000, ROUNDS = 100 };

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

// Volatile, so that the compiler can neither fold the loop nor drop it.
static volatile Vector source, sink;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

__attribute__((noinline, min_vector_width(LANES * 32))) static void multiply_add(void) {
  Vector scale = source + 0.5f, shift = source + 0.3f, sums[SUMS];
  for (int i = 0; i < SUMS; i++) sums[i] = source;
  for (int step = 0; step < STEPS; step++) {
#pragma clang loop unroll(full)
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * scale + shift;
  }
  for (int i = 0; i < SUMS; i++) sink = sums[i];
}

int main(void) {
  double best = 0;
  for (int round = 0; round < ROUNDS; round++) {
    double started = now();
    multiply_add();
    double rate = 2.0 * LANES * SUMS * STEPS / (now() - started);
    if (rate > best) best = rate;
  }
  printf("%.0f\n", best);
  return 0;
}
