// Reads the steps of a region, runs them, and gives their tensors a place.
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "region.h"
#include "sizes.h"

#define MAX_SLOTS (1 << 20)

// Takes the next list from `rest`.
static Error read_list(List *rest, List *list) {
    if (rest->count == 0 || rest->items[0] < 0 || rest->items[0] >= rest->count) {
        return BAD_PROGRAM;
    }
    *list = (List){rest->items + 1, rest->items[0]};
    *rest = (List){list->items + list->count, rest->count - list->count - 1};
    return NULL;
}

// Checks that the operands are at least `least`, and makes room for their slots.
static Error count_slots(Region *region, List operands, int64_t least) {
    for (int64_t i = 0; i < operands.count; i++) {
        if (operands.items[i] < least || operands.items[i] >= MAX_SLOTS) {
            return BAD_PROGRAM;
        }
        if (operands.items[i] >= region->slot_count) {
            region->slot_count = operands.items[i] + 1;
        }
    }
    return NULL;
}

static Error read_step(Region *region, const char *name, FindKernel find_kernel, List *rest,
                       Step *step) {
    TRY(read_list(rest, &step->inputs));
    TRY(read_list(rest, &step->outputs));
    TRY(read_list(rest, &step->parameters));
    TRY(read_list(rest, &step->releases));
    TRY(count_slots(region, step->inputs, INPUT_OPERAND(region->input_count - 1)));
    TRY(count_slots(region, step->outputs, 0));
    TRY(count_slots(region, step->releases, region->output_count));
    step->operation = find_operation(name);
    step->kernel = step->operation ? NULL : find_kernel(name);
    if (!step->operation && !step->kernel) {
        return BAD_PROGRAM;
    }
    const int inputs = step->kernel ? step->kernel->input_count : step->operation->required_inputs;
    const int parameters = step->kernel ? 1 : step->operation->required_parameters;
    bool fits = step->inputs.count >= inputs && step->parameters.count >= parameters;
    for (int i = 0; i < inputs && fits; i++) {
        fits = step->inputs.items[i] != NO_OPERAND;
    }
    return fits ? NULL : BAD_PROGRAM;
}

Error read_region(Region *region, char *names, int64_t count, FindKernel find_kernel) {
    region->slot_count = region->output_count;
    region->steps = calloc((size_t)(count / 4) + 1, sizeof(Step));
    if (!region->steps) {
        return OUT_OF_MEMORY;
    }
    List rest = {region->numbers, count};
    while (names) {
        TRY(read_step(region, strsep(&names, " "), find_kernel, &rest,
                      &region->steps[region->step_count]));
        region->step_count++;
    }
    return rest.count ? BAD_PROGRAM : NULL;
}

Error region_of_kernel(Region *region, const Kernel *kernel) {
    const int64_t inputs = kernel->input_count;
    const int64_t outputs = kernel->output_count;
    int64_t *const numbers = region->numbers = calloc((size_t)(inputs + outputs), sizeof *numbers);
    region->steps = malloc(sizeof(Step));
    if (!numbers || !region->steps) {
        return OUT_OF_MEMORY;
    }
    for (int64_t i = 0; i < inputs + outputs; i++) {
        numbers[i] = i < inputs ? INPUT_OPERAND(i) : i - inputs;
    }
    *region->steps = (Step){
        .kernel = kernel, .inputs = {numbers, inputs}, .outputs = {numbers + inputs, outputs}};
    region->step_count = 1;
    region->slot_count = outputs;
    return NULL;
}

Error finish_region(Region *region) {
    region->slots = calloc((2 * (size_t)region->input_count) + 1, sizeof *region->slots);
    if (!region->slots) {
        return OUT_OF_MEMORY;
    }
    int64_t *const fed = region->slots + region->input_count;
    region->fed.items = fed;
    for (int64_t i = 0; i < region->input_count; i++) {
        if (region->constants[i].type == NO_TYPE) {
            region->slots[i] = region->slot_count++;
            fed[region->fed.count++] = i;
        }
    }
    return NULL;
}

void free_region(Region *region) {
    free(region->numbers);
    free(region->steps);
    free(region->constants);
    free(region->slots);
}

int64_t width_of(int type) {
    static const int8_t WIDTHS[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
    return type >= 0 && type < (int)sizeof WIDTHS ? WIDTHS[type] : 0;
}

const Tensor *step_input(const Frame *frame, int64_t index) {
    const List inputs = frame->step->inputs;
    const int64_t operand = index < inputs.count ? inputs.items[index] : NO_OPERAND;
    if (operand >= NO_OPERAND) {
        return operand == NO_OPERAND ? NULL : &frame->slots[operand];
    }
    const Tensor *const constant = &frame->region->constants[INPUT_OPERAND(operand)];
    return constant->type ? constant : &frame->slots[frame->region->slots[INPUT_OPERAND(operand)]];
}

// An output with all but its `data`.
static Error describe(Frame *frame, int64_t index, int type, int rank, const int64_t *shape,
                      Tensor **tensor) {
    const List outputs = frame->step->outputs;
    if (index >= outputs.count || frame->slots[outputs.items[index]].type || !width_of(type)) {
        return BAD_PROGRAM;
    }
    if (rank > MAX_RANK || !is_shape(rank, shape)) {
        return "a tensor would have a negative size, or be too large";
    }
    Tensor *const made = *tensor = &frame->slots[outputs.items[index]];
    made->type = type;
    made->rank = rank;
    made->count = 1;
    made->offset_in_arena = NOT_IN_ARENA;
    for (int axis = 0; axis < rank; axis++) {
        made->shape[axis] = shape[axis];
        made->count *= shape[axis];
    }
    return NULL;
}

static bool leaves_region(const Frame *frame, const Tensor *tensor) {
    return tensor - frame->slots < frame->region->output_count;
}

static void share(Frame *frame, const Tensor *source, Tensor *tensor) {
    tensor->data = source->data;
    tensor->offset_in_arena = source->offset_in_arena;
    if (source->offset_in_arena != NOT_IN_ARENA) {
        share_buffer(frame->arena, source->offset_in_arena);
    }
}

// The input that an elementwise kernel may write `result` over, if there is one.
static const Tensor *spent_input(const Frame *frame, const Tensor *result) {
    const Step *const step = frame->step;
    if (!step->kernel || !step->releases.count || !step->parameters.items[0]) {
        return NULL;
    }
    for (int64_t i = 0; i < step->releases.count; i++) {
        const Tensor *const input = &frame->slots[step->releases.items[i]];
        if (input->type == result->type && input->count == result->count &&
            input->offset_in_arena != NOT_IN_ARENA &&
            !is_shared(frame->arena, input->offset_in_arena)) {
            return input;
        }
    }
    return NULL;
}

static Error allocate(Frame *frame, Tensor *tensor) {
    const int64_t bytes = tensor->count * width_of(tensor->type);
    if (leaves_region(frame, tensor)) {
        return frame->allocate(frame->call, tensor - frame->slots, tensor);
    }
    if (bytes <= (int64_t)sizeof tensor->small) {
        tensor->data = tensor->small;
        return NULL;
    }
    const Tensor *const spent = spent_input(frame, tensor);
    if (spent) {
        share(frame, spent, tensor);
        return NULL;
    }
    frame->arena = frame->arena ? frame->arena : borrow_arena();
    return frame->arena ? take_buffer(frame->arena, bytes, &tensor->offset_in_arena, &tensor->data)
                        : OUT_OF_MEMORY;
}

Error step_output(Frame *frame, int64_t index, int type, int rank, const int64_t *shape,
                  Tensor **tensor) {
    TRY(describe(frame, index, type, rank, shape, tensor));
    return allocate(frame, *tensor);
}

Error step_view(Frame *frame, const Tensor *source, int rank, const int64_t *shape) {
    Tensor *view = NULL;
    TRY(describe(frame, 0, source->type, rank, shape, &view));
    if (view->count != source->count) {
        return "Reshape: the shapes of its operands do not fit together";
    }
    if (!leaves_region(frame, view) && source->data != source->small) {
        share(frame, source, view);
        return NULL;
    }
    TRY(allocate(frame, view));
    if (view->count) {
        memcpy(view->data, source->data, (size_t)(view->count * width_of(view->type)));
    }
    return NULL;
}

static Error run_step(Frame *frame, const Step *step) {
    frame->step = step;
    for (int64_t i = 0; i < step->inputs.count; i++) {
        const int64_t operand = step->inputs.items[i];
        if (operand >= 0 && frame->slots[operand].type == NO_TYPE) {
            return BAD_PROGRAM;
        }
    }
    TRY(step->kernel ? step->kernel->run(frame->call) : step->operation->run(frame));
    for (int64_t i = 0; i < step->releases.count; i++) {
        Tensor *const tensor = &frame->slots[step->releases.items[i]];
        if (tensor->type && tensor->offset_in_arena != NOT_IN_ARENA) {
            release_buffer(frame->arena, tensor->offset_in_arena);
        }
        tensor->type = NO_TYPE;
    }
    return NULL;
}

static int64_t nanoseconds(void) {
    struct timespec now = {};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1000000000) + now.tv_nsec;
}

static Error time_steps(Frame *frame) {
    const Region *const region = frame->region;
    Tensor times = {.type = INT64_TYPE, .rank = 1, .shape = {region->step_count}};
    TRY(frame->allocate(frame->call, region->output_count, &times));
    int64_t *const spent = memset(times.data, 0, (size_t)region->step_count * sizeof *spent);
    while (frame->next_step < region->step_count) {
        const int64_t number = frame->next_step++;
        const int64_t start = nanoseconds();
        TRY(run_step(frame, &region->steps[number]));
        spent[number] = nanoseconds() - start + 1; // Only a step that was skipped has 0.
    }
    return NULL;
}

static Error run_steps(Frame *frame) {
    const Region *const region = frame->region;
    for (int64_t slot = 0; slot < region->slot_count; slot++) {
        frame->slots[slot].type = NO_TYPE;
    }
    for (int64_t i = 0; i < region->fed.count; i++) {
        const int64_t index = region->fed.items[i];
        TRY(frame->fetch(frame->call, index, &frame->slots[region->slots[index]]));
    }
    TRY(region->is_timed ? time_steps(frame) : NULL);
    while (frame->next_step < region->step_count) {
        TRY(run_step(frame, &region->steps[frame->next_step++]));
    }
    return NULL;
}

Error run_region(Frame *frame) {
    Tensor few[32];
    const size_t bytes = (size_t)frame->region->slot_count * sizeof(Tensor);
    Tensor *const many = bytes > sizeof few ? malloc(bytes) : NULL;
    frame->slots = bytes > sizeof few ? many : few;
    const Error error = frame->slots ? run_steps(frame) : OUT_OF_MEMORY;
    if (frame->arena) {
        return_arena(frame->arena);
    }
    frame->slots = NULL;
    free(many);
    return error;
}
