// Presents the kernels to ONNX Runtime as custom operators.
//
// This file is compiled for the plainest CPU of its architecture, as it must be able to refuse one
// that lacks the instructions of the others. NEEDS_AVX2 and NEEDS_AVX512 say what they are.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "call.h"
#include "ort_api.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#define DOMAIN "graphkiln.native"
#define FROM_RUNTIME "ONNX Runtime has failed"

struct Call {
    const Slot *api;
    void *context;
    // What ONNX Runtime said when it refused a request. It takes the place of the kernel's error.
    Status status;
};

static Error keep_status(Call *call, Status status) {
    call->status = status;
    return status ? FROM_RUNTIME : NULL;
}

#define ASK(call, name, ...) keep_status(call, ORT((call)->api, name)(__VA_ARGS__))

static Error read_shape(Call *call, const void *info, int rank, int64_t *shape) {
    size_t found = 0;
    TRY(ASK(call, GetDimensionsCount, info, &found));
    // ONNX Runtime lets [x] stand for a model's scalar input.
    if (rank == 0 && found == 1) {
        int64_t length = 0;
        TRY(ASK(call, GetDimensions, info, &length, 1));
        found = length != 1;
    }
    if (found != (size_t)rank) {
        return "an input has another rank than the model gives it";
    }
    return rank ? ASK(call, GetDimensions, info, shape, found) : NULL;
}

Error get_input(Call *call, int index, int rank, int64_t *shape, const void **data) {
    void *value = NULL;
    void *info = NULL;
    TRY(ASK(call, KernelContext_GetInput, call->context, (size_t)index, &value));
    TRY(ASK(call, GetTensorTypeAndShape, value, &info));
    const Error error = read_shape(call, info, rank, shape);
    ORT(call->api, ReleaseTensorTypeAndShapeInfo)(info);
    return error ? error : ASK(call, GetTensorMutableData, value, (void **)data);
}

Error get_output(Call *call, int index, int rank, const int64_t *shape, void **data) {
    void *value = NULL;
    TRY(ASK(call, KernelContext_GetOutput, call->context, (size_t)index, shape, (size_t)rank,
            &value));
    return ASK(call, GetTensorMutableData, value, data);
}

typedef struct {
    Task task;
    const void *work;
    _Atomic(Error) error;
} Tasks;

static void run_task(void *shared, size_t number) {
    Tasks *const tasks = shared;
    if (!atomic_load_explicit(&tasks->error, memory_order_relaxed)) {
        const Error error = tasks->task(tasks->work, (int64_t)number);
        if (error) {
            atomic_store(&tasks->error, error);
        }
    }
}

Error run_tasks(Call *call, Task task, const void *work, int64_t count) {
    if (count == 1) {
        return task(work, 0);
    }
    Tasks tasks = {task, work, NULL};
    TRY(ASK(call, KernelContext_ParallelFor, call->context, run_task, (size_t)count, 0, &tasks));
    return atomic_load(&tasks.error);
}

typedef struct {
    CustomOp op;
    const Kernel *kernel;
    const Slot *api;
} Operator;

static const Kernel *kernel_of(const CustomOp *op) { return ((const Operator *)op)->kernel; }

static const char *get_name(const CustomOp *op) { return kernel_of(op)->name; }

static const char *get_provider(const CustomOp *) { return "CPUExecutionProvider"; }

static size_t get_input_count(const CustomOp *op) { return (size_t)kernel_of(op)->input_count; }

static size_t get_output_count(const CustomOp *op) { return (size_t)kernel_of(op)->output_count; }

static int get_input_type(const CustomOp *op, size_t index) { return kernel_of(op)->types[index]; }

static int get_output_type(const CustomOp *op, size_t index) {
    return kernel_of(op)->types[get_input_count(op) + index];
}

static int get_characteristic(const CustomOp *, size_t) { return REQUIRED; }

static int get_memory_type(const CustomOp *, size_t) { return CPU_MEMORY; }

static int get_start_version(const CustomOp *) { return 1; }

static int get_end_version(const CustomOp *) { return INT32_MAX; }

static Status create_kernel(const CustomOp *op, const Slot *, const void *, void **kernel) {
    *kernel = (void *)op;
    return NULL;
}

static void destroy_kernel(void *) {}

static Status compute(void *kernel, void *context) {
    const Operator *const self = kernel;
    Call call = {self->api, context, NULL};
    const Error error = self->kernel->run(&call);
    return call.status || !error ? call.status
                                 : ORT(call.api, CreateStatus)(INVALID_ARGUMENT, error);
}

static const CustomOp CUSTOM_OP = {
    .version = API_VERSION,
    .get_name = get_name,
    .get_provider = get_provider,
    .get_input_type = get_input_type,
    .get_input_count = get_input_count,
    .get_output_type = get_output_type,
    .get_output_count = get_output_count,
    .destroy_kernel = destroy_kernel,
    .get_input_characteristic = get_characteristic,
    .get_output_characteristic = get_characteristic,
    .get_input_memory_type = get_memory_type,
    .create_kernel_v2 = create_kernel,
    .compute_v2 = compute,
    .get_start_version = get_start_version,
    .get_end_version = get_end_version,
};

#ifdef __x86_64__
// Whether the CPU has these features, and the system saves the registers in `state`.
static bool has_features(unsigned extended, unsigned state) {
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA;
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic ||
        !__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & extended) != extended) {
        return false;
    }
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & state) == state;
}
#endif

static Error check_cpu(void) {
#if defined(NEEDS_AVX512)
    if (!has_features(bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL, 0xe6)) {
        return "these kernels need AVX-512, which this CPU lacks; open the manifest's `session`";
    }
#elif defined(NEEDS_AVX2)
    if (!has_features(bit_AVX2, 0x06)) {
        return "these kernels need AVX2 and FMA, which this CPU lacks; open the manifest's "
               "`session`";
    }
#endif
    return NULL;
}

// Every session that registers the library shares one domain, which lives as long as the library.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Operator *operators;
static void *domain;

__attribute__((destructor)) static void release_domain(void) {
    if (domain) {
        ORT(operators->api, ReleaseCustomOpDomain)(domain);
    }
    free(operators);
    domain = NULL;
    operators = NULL;
}

static Status create_domain(const Slot *api) {
    operators = calloc((size_t)KERNEL_COUNT, sizeof *operators);
    if (!operators) {
        return ORT(api, CreateStatus)(EP_FAIL, OUT_OF_MEMORY);
    }
    operators->api = api;
    Status status = ORT(api, CreateCustomOpDomain)(DOMAIN, &domain);
    for (int i = 0; i < KERNEL_COUNT && !status; i++) {
        operators[i] = (Operator){CUSTOM_OP, &KERNELS[i], api};
        status = ORT(api, CustomOpDomain_Add)(domain, &operators[i].op);
    }
    if (status) {
        release_domain();
    }
    return status;
}

// NOLINTNEXTLINE(misc-use-internal-linkage): ONNX Runtime looks it up by name.
__attribute__((visibility("default"))) Status RegisterCustomOps(void *options,
                                                                const ApiBase *base) {
    const Slot *const api = base->get_api(API_VERSION);
    const Error error = api ? check_cpu() : "these kernels need ONNX Runtime 1.17 or newer";
    if (error) {
        return ORT(base->get_api(1), CreateStatus)(EP_FAIL, error);
    }
    pthread_mutex_lock(&lock);
    Status status = domain ? NULL : create_domain(api);
    status = status ? status : ORT(api, AddCustomOpDomain)(options, domain);
    pthread_mutex_unlock(&lock);
    return status;
}
