// A region: steps that run in order within one call from ONNX Runtime.
//
// A step is a generated kernel, or one of the plain operators in `region_steps.c`. The list of
// steps comes from the attributes of the node, as `regions/program.py` writes them. A node that
// calls one kernel is a region of one step.
#pragma once

#include "call.h"

#define MAX_RANK 8
// An operand is a slot of the frame if it is at least 0, and an input of the node if below this.
#define NO_OPERAND (-1)
#define INPUT_OPERAND(index) (-2 - (index))
#define NOT_IN_ARENA (-1)
#define BAD_PROGRAM "a region's attributes do not describe steps that this library can run"

// ONNX's numbers.
enum { NO_TYPE = 0, INT32_TYPE = 6, INT64_TYPE = 7, BOOL_TYPE = 9 };

typedef struct {
    int type;
    int rank;
    int64_t shape[MAX_RANK];
    int64_t count;
    void *data;
    int64_t offset_in_arena;
    // Lists of sizes live long, and would cut the arena's free space into pieces.
    int64_t small[MAX_RANK];
} Tensor;

typedef struct Frame Frame;

typedef struct {
    const char *name;
    Error (*run)(Frame *frame);
    int required_inputs;
    int required_parameters;
    // For arithmetic on integers: an element of the result.
    int64_t (*compute)(const int64_t *operands);
} Operation;

// Null if there is none of that name.
const Operation *find_operation(const char *name);

typedef struct {
    const int64_t *items;
    int64_t count;
} List;

// It has a kernel or an operation. `releases` are the slots that no later step reads.
typedef struct {
    const Kernel *kernel;
    const Operation *operation;
    List inputs;
    List outputs;
    List parameters;
    List releases;
} Step;

// It does not change once it is made, so any number of runs may share it. The first slots of a
// frame are the node's outputs, and the last are those of its inputs that are not constant.
typedef struct {
    // Whether the node is of the operator `Region`, whose types ONNX Runtime does not check.
    bool is_variadic;
    // Whether it has one more output than `output_count`, for the nanoseconds of each step.
    bool is_timed;
    int64_t *numbers;
    Step *steps;
    int64_t step_count;
    int64_t input_count;
    int64_t output_count;
    int64_t slot_count;
    // For each input: the tensor if it is constant, and else its slot.
    Tensor *constants;
    int64_t *slots;
    List fed;
} Region;

// Null if there is none of that name.
typedef const Kernel *(*FindKernel)(const char *name);

// `names` has each step's kernel or operation, with a space between, and is used up. The region's
// `numbers`, of which there are `count`, are each step's four lists, each after its length.
Error read_region(Region *region, char *names, int64_t count, FindKernel find_kernel);
Error region_of_kernel(Region *region, const Kernel *kernel);
// Gives a slot to each input for which `constants` has no tensor.
Error finish_region(Region *region);
void free_region(Region *region);

typedef struct Arena Arena;

// An arena serves one run at a time, and then waits for the next with its pages in place. Those
// that wait are freed when the last region that is counted here goes, and scratch space with them.
void count_regions(int change);
Arena *borrow_arena(void);
void return_arena(Arena *arena);
// A buffer lives until it has been released once more than it has been shared.
Error take_buffer(Arena *arena, int64_t bytes, int64_t *offset, void **data);
void share_buffer(Arena *arena, int64_t offset);
void release_buffer(Arena *arena, int64_t offset);
bool is_shared(Arena *arena, int64_t offset);

// One run of a region.
struct Frame {
    const Region *region;
    Call *call;
    // These give an input of the node, and allocate the `data` of an output.
    Error (*fetch)(Call *call, int64_t index, Tensor *tensor);
    Error (*allocate)(Call *call, int64_t index, Tensor *tensor);
    Tensor *slots;
    Arena *arena;
    const Step *step;
    int64_t next_step;
};

Error run_region(Frame *frame);

// The bytes of an element; 0 for a type whose tensors steps cannot make.
int64_t width_of(int type);
// An input of the current step. Null if it is left out.
const Tensor *step_input(const Frame *frame, int64_t index);
// Allocates an output of the current step.
Error step_output(Frame *frame, int64_t index, int type, int rank, const int64_t *shape,
                  Tensor **tensor);
// Makes the step's output the elements of `source` in another shape.
Error step_view(Frame *frame, const Tensor *source, int rank, const int64_t *shape);

// Elements that go from one place to another. Strides count elements, and may be 0 or negative.
typedef struct {
    int rank;
    int64_t width;
    int64_t shape[MAX_RANK];
    const char *source;
    int64_t source_strides[MAX_RANK];
    char *target;
    int64_t target_strides[MAX_RANK];
} Copy;

Error run_copy(Call *call, const Copy *copy);
