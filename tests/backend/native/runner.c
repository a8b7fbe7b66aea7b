// Runs one kernel without ONNX Runtime, on tensors that have not a byte to spare.
//
// Each call comes on standard input: the kernel's number and its inputs. Its outputs go to standard
// output. A tensor is its rank, its sizes and its elements.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"

#define MAX_RANK 8
#define MAX_TENSORS 64

typedef struct {
    int64_t rank;
    int64_t shape[MAX_RANK];
    size_t bytes;
    void *data;
} Tensor;

struct Call {
    const Kernel *kernel;
    Tensor tensors[MAX_TENSORS];
};

static void allocate(Tensor *tensor, int type) {
    static const size_t WIDTHS[] = {[1] = 4, [2] = 1, [3] = 1, [6] = 4, [7] = 8, [9] = 1};
    tensor->bytes = WIDTHS[type];
    for (int axis = 0; axis < tensor->rank; axis++) {
        tensor->bytes *= (size_t)tensor->shape[axis];
    }
#if __has_feature(address_sanitizer)
    tensor->data = malloc(tensor->bytes);
#else
    // That sanitizer does not run under emulation, so the tensor ends at a page that is closed.
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t room = (tensor->bytes + page - 1) / page * page;
    char *const start = mmap(NULL, room + (2 * page), PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    mprotect(start + page, room, PROT_READ | PROT_WRITE);
    tensor->data = start + page + room - tensor->bytes;
#endif
    // An element that no one writes is then NaN.
    memset(tensor->data, 0xff, tensor->bytes);
}

Error get_input(Call *call, int index, int rank, int64_t *shape, const void **data) {
    memcpy(shape, call->tensors[index].shape, (size_t)rank * sizeof *shape);
    *data = call->tensors[index].data;
    return rank == call->tensors[index].rank ? NULL : "an input has another rank";
}

Error get_output(Call *call, int index, int rank, const int64_t *shape, void **data) {
    index += call->kernel->input_count;
    Tensor *const tensor = &call->tensors[index];
    tensor->rank = rank;
    memcpy(tensor->shape, shape, (size_t)rank * sizeof *shape);
    allocate(tensor, call->kernel->types[index]);
    *data = tensor->data;
    return NULL;
}

// Backwards, since no task may rely on another.
Error run_tasks(Call *call, Task task, const void *work, int64_t count) {
    (void)call;
    while (count--) {
        TRY(task(work, count));
    }
    return NULL;
}

// The finest cut has the most edges.
int64_t thread_count(const Call *) { return 64; }

static void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) {
        exit(2);
    }
}

int main(void) {
    int64_t number = 0;
    while (fread(&number, sizeof number, 1, stdin)) {
        Call call = {.kernel = &KERNELS[number]};
        const int inputs = call.kernel->input_count;
        for (int i = 0; i < inputs; i++) {
            Tensor *const tensor = &call.tensors[i];
            receive(&tensor->rank, sizeof(int64_t));
            receive(tensor->shape, (size_t)tensor->rank * sizeof(int64_t));
            allocate(tensor, call.kernel->types[i]);
            receive(tensor->data, tensor->bytes);
        }
        const Error error = call.kernel->run(&call);
        if (error) {
            fputs(error, stderr);
            _exit(1);
        }
        for (int i = 0; i < inputs + call.kernel->output_count; i++) {
            const Tensor *const tensor = &call.tensors[i];
            if (i >= inputs) {
                fwrite(&tensor->rank, sizeof(int64_t), 1, stdout);
                fwrite(tensor->shape, sizeof(int64_t), (size_t)tensor->rank, stdout);
                fwrite(tensor->data, 1, tensor->bytes, stdout);
            }
#if __has_feature(address_sanitizer)
            free(tensor->data);
#endif
        }
    }
    return 0;
}
