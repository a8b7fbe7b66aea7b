// Presents the kernels to ONNX Runtime as custom operators.
//
// This file is compiled for the plainest CPU of its architecture, as it must be able to refuse one
// that lacks the instructions of the others. NEEDS_AVX2 and NEEDS_AVX512 say what they are.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ort_api.h"
#include "pool.h"
#include "region.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#define DOMAIN "graphkiln.native"
#define FROM_RUNTIME "ONNX Runtime has failed"
#define OTHER_RANK "an input has another rank than the model gives it"

struct Call {
    const Slot *api;
    void *context;
    // What ONNX Runtime said when it refused a request. It takes the place of the kernel's error.
    Status status;
    Frame frame;
    // The node's note of `thread_count`, which is 0 until a kernel asks.
    _Atomic(int64_t) *threads;
};

static Error keep_status(Call *call, Status status) {
    call->status = status;
    return status ? FROM_RUNTIME : NULL;
}

#define ASK(call, name, ...) keep_status(call, ORT((call)->api, name)(__VA_ARGS__))

static Error read_shape(Call *call, const void *info, Tensor *tensor) {
    size_t rank = 0;
    TRY(ASK(call, GetTensorElementType, info, &tensor->type));
    TRY(ASK(call, GetDimensionsCount, info, &rank));
    if (rank > MAX_RANK) {
        return OTHER_RANK;
    }
    TRY(ASK(call, GetDimensions, info, tensor->shape, rank));
    tensor->rank = (int)rank;
    tensor->count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        tensor->count *= tensor->shape[axis];
    }
    return NULL;
}

static Error read_tensor(Call *call, void *value, Tensor *tensor) {
    void *info = NULL;
    TRY(ASK(call, GetTensorTypeAndShape, value, &info));
    const Error error = read_shape(call, info, tensor);
    ORT(call->api, ReleaseTensorTypeAndShapeInfo)(info);
    tensor->offset_in_arena = NOT_IN_ARENA;
    return error ? error : ASK(call, GetTensorMutableData, value, &tensor->data);
}

static Error fetch_input(Call *call, int64_t index, Tensor *tensor) {
    void *value = NULL;
    TRY(ASK(call, KernelContext_GetInput, call->context, (size_t)index, &value));
    return value ? read_tensor(call, value, tensor) : BAD_PROGRAM;
}

static Error allocate_output(Call *call, int64_t index, Tensor *tensor) {
    void *value = NULL;
    TRY(ASK(call, KernelContext_GetOutput, call->context, (size_t)index, tensor->shape,
            (size_t)tensor->rank, &value));
    if (!value) {
        return BAD_PROGRAM;
    }
    if (!call->frame.region->is_variadic) {
        return ASK(call, GetTensorMutableData, value, &tensor->data);
    }
    // A region's outputs have the types that the graph declares, which nothing else has checked.
    const int type = tensor->type;
    TRY(read_tensor(call, value, tensor));
    return tensor->type == type ? NULL : BAD_PROGRAM;
}

Error get_input(Call *call, int index, int rank, int64_t *shape, const void **data) {
    const Tensor *const tensor = step_input(&call->frame, index);
    if (tensor->type != call->frame.step->kernel->types[index]) {
        return BAD_PROGRAM;
    }
    // ONNX Runtime lets [x] stand for a model's scalar input.
    if (tensor->rank != rank && (rank != 0 || tensor->rank != 1 || tensor->count != 1)) {
        return OTHER_RANK;
    }
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = tensor->shape[axis];
    }
    *data = tensor->data;
    return NULL;
}

Error get_output(Call *call, int index, int rank, const int64_t *shape, void **data) {
    const Kernel *const kernel = call->frame.step->kernel;
    Tensor *tensor = NULL;
    TRY(step_output(&call->frame, index, kernel->types[kernel->input_count + index], rank, shape,
                    &tensor));
    *data = tensor->data;
    return NULL;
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

int64_t thread_count(const Call *call) {
    int64_t count = atomic_load_explicit(call->threads, memory_order_relaxed);
    if (count == 0) {
        count = measure_pool(call->api, call->context);
        atomic_store_explicit(call->threads, count, memory_order_relaxed);
    }
    return count;
}

typedef struct {
    CustomOp op;
    const Kernel *kernel;
    const Slot *api;
    char alias[24];
} Operator;

// Its one input and its one output each stand for any number, of any types.
static const Kernel REGION = {"Region", NULL, 1, 1, (const int[]){NO_TYPE, NO_TYPE}};

// An exported graph gives each kind of call a meaning without this library, as a function of the
// call's name. So a region has these names too: `Region_0`, `Region_1` and so on.
#define REGION_ALIASES 64

static const Kernel *kernel_of(const CustomOp *op) { return ((const Operator *)op)->kernel; }

static const char *get_name(const CustomOp *op) {
    const char *const alias = ((const Operator *)op)->alias;
    return *alias ? alias : kernel_of(op)->name;
}

static const char *get_provider(const CustomOp *) { return "CPUExecutionProvider"; }

static size_t get_input_count(const CustomOp *op) { return (size_t)kernel_of(op)->input_count; }

static size_t get_output_count(const CustomOp *op) { return (size_t)kernel_of(op)->output_count; }

static int get_input_type(const CustomOp *op, size_t index) { return kernel_of(op)->types[index]; }

static int get_output_type(const CustomOp *op, size_t index) {
    return kernel_of(op)->types[get_input_count(op) + index];
}

static int get_characteristic(const CustomOp *op, size_t) {
    return kernel_of(op) == &REGION ? VARIADIC : REQUIRED;
}

static int get_least_operands(const CustomOp *) { return 1; }

static int are_operands_alike(const CustomOp *) { return false; }

static int get_memory_type(const CustomOp *, size_t) { return CPU_MEMORY; }

static int get_start_version(const CustomOp *) { return 1; }

static int get_end_version(const CustomOp *) { return INT32_MAX; }

// What ONNX Runtime keeps for each node.
typedef struct {
    const Slot *api;
    Region region;
    _Atomic(int64_t) threads;
} Node;

static Status status_of(const Call *call, Error error) {
    return call->status || !error ? call->status
                                  : ORT(call->api, CreateStatus)(INVALID_ARGUMENT, error);
}

static const Kernel *find_kernel(const char *name) {
    for (int i = 0; i < KERNEL_COUNT; i++) {
        if (strcmp(KERNELS[i].name, name) == 0) {
            return &KERNELS[i];
        }
    }
    return NULL;
}

static Error read_steps(Call *call, const void *info, Region *region) {
    size_t length = 0;
    size_t count = 0;
    int64_t is_timed = 0;
    TRY(ASK(call, KernelInfoGetAttribute_int64, info, "is_timed", &is_timed));
    region->is_timed = is_timed != 0;
    region->output_count -= region->is_timed;
    TRY(ASK(call, KernelInfoGetAttribute_string, info, "steps", NULL, &length));
    TRY(ASK(call, KernelInfoGetAttributeArray_int64, info, "operands", NULL, &count));
    region->numbers = calloc(count + 1, sizeof *region->numbers);
    if (!region->numbers) {
        return OUT_OF_MEMORY;
    }
    TRY(ASK(call, KernelInfoGetAttributeArray_int64, info, "operands", region->numbers, &count));
    char *const names = calloc(length + 1, 1);
    Error error = names ? ASK(call, KernelInfoGetAttribute_string, info, "steps", names, &length)
                        : OUT_OF_MEMORY;
    error = error ? error : read_region(region, names, (int64_t)count, find_kernel);
    free(names);
    return error;
}

// Constants live as long as the session, so they are looked at once.
static Error read_node(Call *call, const Kernel *kernel, const void *info, Region *region) {
    size_t inputs = 0;
    size_t outputs = 0;
    TRY(ASK(call, KernelInfo_GetInputCount, info, &inputs));
    TRY(ASK(call, KernelInfo_GetOutputCount, info, &outputs));
    region->input_count = (int64_t)inputs;
    region->output_count = (int64_t)outputs;
    region->is_variadic = kernel == &REGION;
    region->constants = calloc(inputs + 1, sizeof *region->constants);
    if (!region->constants) {
        return OUT_OF_MEMORY;
    }
    TRY(region->is_variadic ? read_steps(call, info, region) : region_of_kernel(region, kernel));
    for (size_t i = 0; i < inputs; i++) {
        int is_constant = 0;
        void *value = NULL;
        TRY(ASK(call, KernelInfoGetConstantInput_tensor, info, i, &is_constant, &value));
        TRY(is_constant ? read_tensor(call, value, &region->constants[i]) : NULL);
    }
    return finish_region(region);
}

static void destroy_kernel(void *kernel) {
    Node *const node = kernel;
    if (node) {
        free_region(&node->region);
        free(node);
        count_regions(-1);
    }
}

static Status create_kernel(const CustomOp *op, const Slot *api, const void *info, void **kernel) {
    Call call = {.api = api};
    Node *const node = calloc(1, sizeof *node);
    if (!node) {
        return status_of(&call, OUT_OF_MEMORY);
    }
    node->api = api;
    count_regions(1);
    const Error error = read_node(&call, kernel_of(op), info, &node->region);
    *kernel = error ? NULL : node;
    if (error) {
        destroy_kernel(node);
    }
    return status_of(&call, error);
}

static Status compute(void *kernel, void *context) {
    Node *const node = kernel;
    Call call = {.api = node->api,
                 .context = context,
                 .frame = {.fetch = fetch_input, .allocate = allocate_output},
                 .threads = &node->threads};
    call.frame.region = &node->region;
    call.frame.call = &call;
    return status_of(&call, run_region(&call.frame));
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
    .get_least_inputs = get_least_operands,
    .are_inputs_alike = are_operands_alike,
    .get_least_outputs = get_least_operands,
    .are_outputs_alike = are_operands_alike,
    .create_kernel_v2 = create_kernel,
    .compute_v2 = compute,
    .get_start_version = get_start_version,
    .get_end_version = get_end_version,
};

#ifdef __x86_64__
// Whether the CPU has these features, and the system saves the registers in `state`.
static bool has_features(unsigned extended, unsigned state) {
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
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
    operators = calloc((size_t)KERNEL_COUNT + 1 + REGION_ALIASES, sizeof *operators);
    if (!operators) {
        return ORT(api, CreateStatus)(EP_FAIL, OUT_OF_MEMORY);
    }
    operators->api = api;
    Status status = ORT(api, CreateCustomOpDomain)(DOMAIN, &domain);
    for (int i = 0; i <= KERNEL_COUNT + REGION_ALIASES && !status; i++) {
        operators[i] = (Operator){CUSTOM_OP, i < KERNEL_COUNT ? &KERNELS[i] : &REGION, api, ""};
        if (i > KERNEL_COUNT) {
            // NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.*): the size is given.
            (void)snprintf(operators[i].alias, sizeof operators[i].alias, "%s_%d", REGION.name,
                           i - KERNEL_COUNT - 1);
        }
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
