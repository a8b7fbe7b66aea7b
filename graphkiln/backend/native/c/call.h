// What a kernel can ask of the runtime that calls it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Null for success, or else a static text that says what is wrong.
typedef const char *Error;

#define OUT_OF_MEMORY "there is no memory for a kernel's scratch space"

#define TRY(action)                                                                                \
    do {                                                                                           \
        const Error failure = (action);                                                            \
        if (failure) {                                                                             \
            return failure;                                                                        \
        }                                                                                          \
    } while (0)

// One run of one node. Kernels keep nothing between runs, so any number may go on at once.
typedef struct Call Call;

// Fills `shape`, which has room for `rank` sizes. A tensor of another rank is an error.
Error get_input(Call *call, int index, int rank, int64_t *shape, const void **data);
Error get_output(Call *call, int index, int rank, const int64_t *shape, void **data);

typedef Error (*Task)(const void *work, int64_t number);

// Runs the tasks on the session's threads, and returns the error of any that failed.
Error run_tasks(Call *call, Task task, const void *work, int64_t count);

// How many threads share those tasks, as well as can be known. It is at least 1, and cheap to ask.
// It may choose how work is cut, but must change no bit of a result.
int64_t thread_count(const Call *call);

typedef struct {
    const char *name;
    Error (*run)(Call *call);
    int input_count;
    int output_count;
    // ONNX's numbers for the element types of the inputs, and then of the outputs.
    const int *types;
} Kernel;

// The generated code defines these.
extern const Kernel KERNELS[];
extern const int KERNEL_COUNT;
