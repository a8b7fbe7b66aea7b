// The part of ONNX Runtime's C interface that the library uses. Its Python wheel has no headers.
//
// The interface is a table of functions that only grows at its end, so each has a fixed slot. A
// test holds the slots and the layout of `CustomOp` against the real header.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The first version that lets an operator fail and use the session's threads.
#define API_VERSION 17

#define INVALID_ARGUMENT 2
#define EP_FAIL 11
#define CPU_MEMORY 0
#define REQUIRED 0
#define VARIADIC 2

// Null for success.
typedef void *Status;
typedef void (*const Slot)(void);

typedef struct {
    const Slot *(*get_api)(uint32_t version);
} ApiBase;

typedef struct CustomOp CustomOp;

struct CustomOp {
    uint32_t version;
    void *create_kernel;
    const char *(*get_name)(const CustomOp *op);
    const char *(*get_provider)(const CustomOp *op);
    int (*get_input_type)(const CustomOp *op, size_t index);
    size_t (*get_input_count)(const CustomOp *op);
    int (*get_output_type)(const CustomOp *op, size_t index);
    size_t (*get_output_count)(const CustomOp *op);
    void *compute;
    void (*destroy_kernel)(void *kernel);
    int (*get_input_characteristic)(const CustomOp *op, size_t index);
    int (*get_output_characteristic)(const CustomOp *op, size_t index);
    int (*get_input_memory_type)(const CustomOp *op, size_t index);
    int (*get_least_inputs)(const CustomOp *op);
    int (*are_inputs_alike)(const CustomOp *op);
    int (*get_least_outputs)(const CustomOp *op);
    int (*are_outputs_alike)(const CustomOp *op);
    Status (*create_kernel_v2)(const CustomOp *op, const Slot *api, const void *info,
                               void **kernel);
    Status (*compute_v2)(void *kernel, void *context);
    void *infer_output_shape;
    int (*get_start_version)(const CustomOp *op);
    int (*get_end_version)(const CustomOp *op);
    void *of_later_versions[4];
};

// Name, slot, result and parameters.
// clang-format off
#define FOR_EACH_FUNCTION(each)                                                                    \
    each(CreateStatus, 0, Status, int, const char *)                                               \
    each(CreateCustomOpDomain, 26, Status, const char *, void **)                                  \
    each(CustomOpDomain_Add, 27, Status, void *, const CustomOp *)                                 \
    each(AddCustomOpDomain, 28, Status, void *, void *)                                            \
    each(GetTensorMutableData, 51, Status, void *, void **)                                        \
    each(GetTensorElementType, 60, Status, const void *, int *)                                    \
    each(GetDimensionsCount, 61, Status, const void *, size_t *)                                   \
    each(GetDimensions, 62, Status, const void *, int64_t *, size_t)                               \
    each(GetTensorTypeAndShape, 65, Status, const void *, void **)                                 \
    each(KernelInfoGetAttribute_int64, 86, Status, const void *, const char *, int64_t *)          \
    each(KernelInfoGetAttribute_string, 87, Status, const void *, const char *, char *, size_t *)  \
    each(KernelContext_GetInput, 90, Status, const void *, size_t, void **)                        \
    each(KernelContext_GetOutput, 91, Status, void *, size_t, const int64_t *, size_t, void **)    \
    each(ReleaseStatus, 93, void, Status)                                                          \
    each(ReleaseTensorTypeAndShapeInfo, 99, void, void *)                                          \
    each(ReleaseCustomOpDomain, 101, void, void *)                                                 \
    each(KernelInfoGetAttributeArray_int64, 163, Status, const void *, const char *, int64_t *,    \
         size_t *)                                                                                 \
    each(KernelInfo_GetInputCount, 230, Status, const void *, size_t *)                            \
    each(KernelInfo_GetOutputCount, 231, Status, const void *, size_t *)                           \
    each(KernelInfoGetConstantInput_tensor, 249, Status, const void *, size_t, int *, void **)     \
    each(KernelContext_ParallelFor, 274, Status, const void *, void (*)(void *, size_t),           \
         size_t, size_t, void *)
// clang-format on

#define DECLARE_FUNCTION(name, slot, Result, ...)                                                  \
    enum { name##_SLOT = (slot) };                                                                 \
    typedef Result (*name##_Function)(__VA_ARGS__);

FOR_EACH_FUNCTION(DECLARE_FUNCTION)

#define ORT(api, name) ((name##_Function)(api)[name##_SLOT])
