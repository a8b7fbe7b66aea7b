// The plain operators between a region's kernels: views, copies, arithmetic on shapes, and If.
//
// They take tensors of any rank and element width, and give what ONNX Runtime's own give, bit for
// bit. `regions/operations.py` says which nodes they stand for, and what their parameters are.
#include <string.h>

#include "cut.h"
#include "region.h"

#define MISFIT(name) name ": the shapes of its operands do not fit together"
#define REQUIRE(condition, error) TRY((condition) ? NULL : (error))
#define MAX_OPERANDS 3
// Looking up an index takes as long as copying this many bytes.
#define GATHER_INDEX_BYTES 16

enum { CONSTANT_MODE, REFLECT_MODE, EDGE_MODE };

static int64_t parameter(const Frame *frame, int index) {
    return frame->step->parameters.items[index];
}

static bool has_integers(const Tensor *tensor) {
    return tensor->type == INT64_TYPE || tensor->type == INT32_TYPE || tensor->type == BOOL_TYPE;
}

static int64_t integer_at(const Tensor *tensor, int64_t index) {
    if (tensor->type == INT64_TYPE) {
        return ((const int64_t *)tensor->data)[index];
    }
    return tensor->type == INT32_TYPE ? ((const int32_t *)tensor->data)[index]
                                      : ((const uint8_t *)tensor->data)[index];
}

static void set_integer(const Tensor *tensor, int64_t index, int64_t value) {
    if (tensor->type == INT64_TYPE) {
        ((int64_t *)tensor->data)[index] = value;
    } else if (tensor->type == INT32_TYPE) {
        ((int32_t *)tensor->data)[index] = (int32_t)value;
    } else {
        ((uint8_t *)tensor->data)[index] = value != 0;
    }
}

// A short list of integers, such as a shape. An input that is left out is an empty one.
typedef struct {
    int count;
    int64_t items[2 * MAX_RANK];
} Integers;

static Error read_integers(const Frame *frame, int index, int most, Integers *list) {
    const Tensor *const tensor = step_input(frame, index);
    list->count = 0;
    REQUIRE(!tensor || (has_integers(tensor) && tensor->rank <= 1 && tensor->count <= most),
            "a shape, or a list of axes or bounds, is too long or is no list");
    for (; tensor && list->count < tensor->count; list->count++) {
        list->items[list->count] = integer_at(tensor, list->count);
    }
    return NULL;
}

static Error read_axis(int64_t given, int rank, int *axis) {
    *axis = (int)(given < 0 ? given + rank : given);
    return given >= -rank && given < rank ? NULL : "an operator names an axis that its input lacks";
}

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : smaller(value, most);
}

static int64_t count_of(const int64_t *shape, int first, int end) {
    int64_t count = 1;
    for (int axis = first; axis < end; axis++) {
        count *= shape[axis];
    }
    return count;
}

static void dense_strides(const Tensor *tensor, int64_t *strides) {
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= tensor->shape[axis];
    }
}

// The strides with which `tensor` is repeated in a tensor of `rank`.
static void broadcast_strides(const Tensor *tensor, int rank, int64_t *strides) {
    const int front = rank - tensor->rank;
    dense_strides(tensor, strides + front);
    for (int axis = 0; axis < rank; axis++) {
        strides[axis] = axis < front || tensor->shape[axis - front] == 1 ? 0 : strides[axis];
    }
}

// Widens `shape` so that `sizes` broadcast to it. Where they cannot, a size becomes negative.
static void broadcast(Integers *shape, int rank, const int64_t *sizes) {
    const Integers old = *shape;
    shape->count = rank > old.count ? rank : old.count;
    for (int back = 1; back <= shape->count; back++) {
        shape->items[shape->count - back] =
            broadcast_size(back <= old.count ? old.items[old.count - back] : 1,
                           back <= rank ? sizes[rank - back] : 1);
    }
}

// All of `target`, from the start of `source`, whose strides are yet to be set.
static Copy copy_into(const Tensor *target, const void *source) {
    Copy copy = {.rank = target->rank,
                 .width = width_of(target->type),
                 .source = source,
                 .target = target->data};
    memcpy(copy.shape, target->shape, (size_t)target->rank * sizeof(int64_t));
    dense_strides(target, copy.target_strides);
    return copy;
}

static Error output_integers(Frame *frame, int rank, int64_t count, const int64_t *items) {
    Tensor *y = NULL;
    const int64_t shape[] = {count};
    TRY(step_output(frame, 0, INT64_TYPE, rank, shape, &y));
    for (int64_t i = 0; i < count; i++) {
        set_integer(y, i, items[i]);
    }
    return NULL;
}

static Error run_list(Frame *frame) {
    return output_integers(frame, 1, frame->step->parameters.count, frame->step->parameters.items);
}

static Error run_shape(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    const int64_t start = slice_bound(parameter(frame, 0), x->rank, 0, x->rank);
    const int64_t end = slice_bound(parameter(frame, 1), x->rank, start, x->rank);
    return output_integers(frame, 1, end - start, x->shape + start);
}

static Error run_size(Frame *frame) {
    return output_integers(frame, 0, 1, &step_input(frame, 0)->count);
}

static Error run_identity(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    return step_view(frame, x, x->rank, x->shape);
}

static Error run_flatten(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    int axis = x->rank;
    if (parameter(frame, 0) != x->rank) {
        TRY(read_axis(parameter(frame, 0), x->rank, &axis));
    }
    const int64_t shape[] = {count_of(x->shape, 0, axis), count_of(x->shape, axis, x->rank)};
    return step_view(frame, x, 2, shape);
}

static int64_t count_without_zeros(int rank, const int64_t *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        count *= shape[axis] ? shape[axis] : 1;
    }
    return count;
}

static Error run_reshape(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    Integers shape;
    TRY(read_integers(frame, 1, MAX_RANK, &shape));
    int open = -1;
    for (int axis = 0; axis < shape.count; axis++) {
        if (shape.items[axis] == -1 && open < 0) {
            open = axis;
            shape.items[axis] = 1;
        } else if (shape.items[axis] == 0 && !parameter(frame, 0)) {
            REQUIRE(axis < x->rank, MISFIT("Reshape"));
            shape.items[axis] = x->shape[axis];
        }
    }
    REQUIRE(is_shape(shape.count, shape.items), MISFIT("Reshape"));
    if (open >= 0) {
        shape.items[open] = infer_size(x->count, count_of(shape.items, 0, shape.count),
                                       count_without_zeros(x->rank, x->shape),
                                       count_without_zeros(shape.count, shape.items));
    }
    return step_view(frame, x, shape.count, shape.items);
}

static Error mark_axes(const Integers *axes, int rank, bool *is_listed) {
    for (int i = 0; i < axes->count; i++) {
        int axis = 0;
        TRY(read_axis(axes->items[i], rank, &axis));
        is_listed[axis] = true;
    }
    return NULL;
}

static Error run_squeeze(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    Integers axes;
    bool is_listed[MAX_RANK] = {};
    TRY(read_integers(frame, 1, 2 * MAX_RANK, &axes));
    TRY(mark_axes(&axes, x->rank, is_listed));
    Integers shape = {};
    for (int axis = 0; axis < x->rank; axis++) {
        REQUIRE(!is_listed[axis] || x->shape[axis] == 1, MISFIT("Squeeze"));
        if (axes.count ? !is_listed[axis] : x->shape[axis] != 1) {
            shape.items[shape.count++] = x->shape[axis];
        }
    }
    return step_view(frame, x, shape.count, shape.items);
}

static Error run_unsqueeze(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    Integers axes;
    bool is_listed[MAX_RANK] = {};
    TRY(read_integers(frame, 1, MAX_RANK - x->rank, &axes));
    const int rank = x->rank + axes.count;
    TRY(mark_axes(&axes, rank, is_listed));
    int64_t shape[MAX_RANK] = {};
    for (int axis = 0, kept = 0; axis < rank; axis++) {
        REQUIRE(is_listed[axis] || kept < x->rank, "Unsqueeze: it names an axis twice");
        shape[axis] = is_listed[axis] ? 1 : x->shape[kept++];
    }
    return step_view(frame, x, rank, shape);
}

static Error run_transpose(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    const List order = frame->step->parameters;
    REQUIRE(order.count == 0 || order.count == x->rank, MISFIT("Transpose"));
    int64_t strides[MAX_RANK] = {};
    int64_t shape[MAX_RANK] = {};
    int axes[MAX_RANK] = {};
    bool is_taken[MAX_RANK] = {};
    for (int axis = 0; axis < x->rank; axis++) {
        TRY(read_axis(order.count ? order.items[axis] : -1 - axis, x->rank, &axes[axis]));
        REQUIRE(!is_taken[axes[axis]], "Transpose: it names an axis twice");
        is_taken[axes[axis]] = true;
        shape[axis] = x->shape[axes[axis]];
    }
    bool keeps_order = true;
    for (int axis = 0, last = -1; axis < x->rank; axis++) {
        keeps_order &= shape[axis] == 1 || axes[axis] > last;
        last = shape[axis] == 1 ? last : axes[axis];
    }
    if (keeps_order) {
        return step_view(frame, x, x->rank, shape);
    }
    Tensor *y = NULL;
    TRY(step_output(frame, 0, x->type, x->rank, shape, &y));
    Copy copy = copy_into(y, x->data);
    dense_strides(x, strides);
    for (int axis = 0; axis < x->rank; axis++) {
        copy.source_strides[axis] = strides[axes[axis]];
    }
    return run_copy(frame->call, &copy);
}

static Error run_expand(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    Integers shape;
    TRY(read_integers(frame, 1, MAX_RANK, &shape));
    broadcast(&shape, x->rank, x->shape);
    REQUIRE(is_shape(shape.count, shape.items), MISFIT("Expand"));
    if (count_of(shape.items, 0, shape.count) == x->count) {
        return step_view(frame, x, shape.count, shape.items);
    }
    Tensor *y = NULL;
    TRY(step_output(frame, 0, x->type, shape.count, shape.items, &y));
    Copy copy = copy_into(y, x->data);
    broadcast_strides(x, y->rank, copy.source_strides);
    return run_copy(frame->call, &copy);
}

static Error run_constant_of_shape(Frame *frame) {
    Integers shape;
    Tensor *y = NULL;
    TRY(read_integers(frame, 0, MAX_RANK, &shape));
    TRY(step_output(frame, 0, (int)parameter(frame, 0), shape.count, shape.items, &y));
    const Copy copy = copy_into(y, &frame->step->parameters.items[1]);
    return run_copy(frame->call, &copy);
}

// An axis of a Slice. ONNX Runtime takes the largest integer to mean "to the end", either way.
static int64_t cut_axis(int64_t size, int64_t *start, int64_t end, int64_t *step) {
    if (size == 0) {
        *start = *step = 0;
        return 0;
    }
    *step = clamp(*step, -size, size);
    const bool is_open = end == INT32_MAX || end == INT64_MAX;
    if (*step > 0) {
        *start = slice_bound(*start, size, 0, size);
        return slice_length((is_open ? size : slice_bound(end, size, 0, size)) - *start, *step);
    }
    *start = slice_bound(*start, size, 0, size - 1);
    return slice_length(*start - (is_open ? -1 : slice_bound(end, size, -1, size)), -*step);
}

static Error run_slice(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    Integers starts;
    Integers ends;
    Integers axes;
    Integers steps;
    TRY(read_integers(frame, 1, x->rank, &starts));
    TRY(read_integers(frame, 2, x->rank, &ends));
    TRY(read_integers(frame, 3, x->rank, &axes));
    TRY(read_integers(frame, 4, x->rank, &steps));
    REQUIRE(ends.count == starts.count && (!axes.count || axes.count == starts.count) &&
                (!steps.count || steps.count == starts.count),
            "Slice: its bounds do not fit together");
    Tensor part = *x;
    int64_t strides[MAX_RANK] = {};
    bool is_cut[MAX_RANK] = {};
    int64_t offset = 0;
    dense_strides(x, strides);
    for (int i = 0; i < starts.count; i++) {
        int axis = 0;
        int64_t step = steps.count ? steps.items[i] : 1;
        TRY(read_axis(axes.count ? axes.items[i] : i, x->rank, &axis));
        REQUIRE(step && !is_cut[axis], "Slice: a step is 0, or it names an axis twice");
        is_cut[axis] = true;
        part.shape[axis] = cut_axis(x->shape[axis], &starts.items[i], ends.items[i], &step);
        offset += starts.items[i] * strides[axis];
        strides[axis] *= step;
    }
    Tensor *y = NULL;
    TRY(step_output(frame, 0, x->type, x->rank, part.shape, &y));
    if (y->count == 0) {
        return NULL;
    }
    Copy copy = copy_into(y, (const char *)x->data + (offset * width_of(x->type)));
    memcpy(copy.source_strides, strides, sizeof strides);
    return run_copy(frame->call, &copy);
}

static Error run_split(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    const Tensor *const sizes = step_input(frame, 1);
    const int64_t parts = frame->step->outputs.count;
    const bool is_listed = sizes && sizes->count;
    int axis = 0;
    TRY(read_axis(parameter(frame, 0), x->rank, &axis));
    REQUIRE(parts && (!is_listed || (has_integers(sizes) && sizes->count == parts)),
            MISFIT("Split"));
    const int64_t total = x->shape[axis];
    const int64_t even = divide_upwards(total, parts);
    Tensor part = *x;
    int64_t start = 0;
    for (int64_t i = 0; i < parts; i++) {
        const int64_t usual = i == parts - 1 && parameter(frame, 1) ? total - start : even;
        const int64_t size = part.shape[axis] = is_listed ? integer_at(sizes, i) : usual;
        REQUIRE(size >= 0 && size <= total - start, MISFIT("Split"));
        Tensor *y = NULL;
        TRY(step_output(frame, i, x->type, x->rank, part.shape, &y));
        if (y->count) {
            Copy copy = copy_into(y, x->data);
            dense_strides(x, copy.source_strides);
            copy.source += start * copy.source_strides[axis] * copy.width;
            TRY(run_copy(frame->call, &copy));
        }
        start += size;
    }
    return start == total ? NULL : MISFIT("Split");
}

// ONNX Runtime lets an empty input have any other sizes, and people feed an empty past so.
static Error concatenated(const Frame *frame, int *axis, Tensor *whole) {
    const int64_t count = frame->step->inputs.count;
    *whole = *step_input(frame, 0);
    for (int64_t i = 1; i < count; i++) {
        const Tensor *const x = step_input(frame, i);
        REQUIRE(x && x->type == whole->type, BAD_PROGRAM);
        *whole = !whole->count && x->count ? *x : *whole;
    }
    TRY(read_axis(parameter(frame, 0), whole->rank, axis));
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        const Tensor *const x = step_input(frame, i);
        REQUIRE(x->rank > *axis, MISFIT("Concat"));
        if (whole->count && (x->count || x->shape[*axis])) {
            REQUIRE(x->rank == whole->rank, MISFIT("Concat"));
            for (int other = 0; other < x->rank; other++) {
                REQUIRE(other == *axis || x->shape[other] == whole->shape[other], MISFIT("Concat"));
            }
        }
        REQUIRE(!__builtin_add_overflow(total, x->shape[*axis], &total), MISFIT("Concat"));
    }
    whole->shape[*axis] = total;
    // Inputs that are all empty cannot fill a result that is not.
    REQUIRE(whole->count || !count_of(whole->shape, 0, whole->rank), MISFIT("Concat"));
    return NULL;
}

static Error run_concat(Frame *frame) {
    int axis = 0;
    Tensor whole;
    Tensor *y = NULL;
    TRY(concatenated(frame, &axis, &whole));
    TRY(step_output(frame, 0, whole.type, whole.rank, whole.shape, &y));
    Copy copy = copy_into(y, NULL);
    for (int64_t i = 0; i < frame->step->inputs.count; i++) {
        const Tensor *const x = step_input(frame, i);
        if (x->count) {
            copy.source = x->data;
            copy.shape[axis] = x->shape[axis];
            dense_strides(x, copy.source_strides);
            TRY(run_copy(frame->call, &copy));
            copy.target += x->shape[axis] * copy.target_strides[axis] * copy.width;
        }
    }
    return NULL;
}

// Adds a border at each end of `axis` to what `inner` has written, and widens `inner` to cover it.
static Error pad_axis(Frame *frame, Copy *inner, int axis, const int64_t *borders,
                      const void *filling) {
    const int64_t mode = parameter(frame, 0);
    const int64_t size = inner->shape[axis];
    const int64_t stride = inner->target_strides[axis] * inner->width;
    for (int side = 0; side < 2; side++) {
        if (!borders[side]) {
            continue;
        }
        Copy border = *inner;
        border.shape[axis] = borders[side];
        border.target += (side ? size : -borders[0]) * stride;
        if (mode == CONSTANT_MODE) {
            border.source = filling;
            memset(border.source_strides, 0, sizeof border.source_strides);
        } else {
            const bool mirrors = mode == REFLECT_MODE;
            REQUIRE(size > (mirrors ? borders[side] : 0), "Pad: its input is too short");
            const int64_t first = side ? size - 1 - mirrors : borders[0] * mirrors;
            border.source = inner->target + (first * stride);
            memcpy(border.source_strides, border.target_strides, sizeof border.source_strides);
            border.source_strides[axis] *= -(int64_t)mirrors;
        }
        TRY(run_copy(frame->call, &border));
    }
    inner->target -= borders[0] * stride;
    inner->shape[axis] += borders[0] + borders[1];
    return NULL;
}

static Error run_pad(Frame *frame) {
    static const int64_t ZERO = 0;
    const Tensor *const x = step_input(frame, 0);
    const Tensor *const value = step_input(frame, 2);
    const int rank = x->rank;
    Integers pads = {};
    TRY(read_integers(frame, 1, 2 * MAX_RANK, &pads));
    REQUIRE(pads.count == 2 * rank && (!value || (value->type == x->type && value->count == 1)),
            MISFIT("Pad"));
    int64_t shape[MAX_RANK] = {};
    for (int axis = 0; axis < rank; axis++) {
        REQUIRE(!__builtin_add_overflow(x->shape[axis], pads.items[axis], &shape[axis]) &&
                    !__builtin_add_overflow(shape[axis], pads.items[axis + rank], &shape[axis]),
                MISFIT("Pad"));
    }
    Tensor *y = NULL;
    TRY(step_output(frame, 0, x->type, rank, shape, &y));
    if (y->count == 0) {
        return NULL;
    }
    // A negative pad crops, so the input covers the places from `before` up to `end`.
    Copy inner = copy_into(y, x->data);
    int64_t before[MAX_RANK] = {};
    int64_t skipped = 0;
    bool is_empty = false;
    dense_strides(x, inner.source_strides);
    for (int axis = 0; axis < rank; axis++) {
        before[axis] = clamp(pads.items[axis], 0, shape[axis]);
        inner.shape[axis] =
            clamp(pads.items[axis] + x->shape[axis], before[axis], shape[axis]) - before[axis];
        inner.target += before[axis] * inner.target_strides[axis] * inner.width;
        skipped += (before[axis] - pads.items[axis]) * inner.source_strides[axis];
        is_empty |= inner.shape[axis] == 0;
    }
    if (!is_empty) {
        inner.source += skipped * inner.width;
        TRY(run_copy(frame->call, &inner));
    }
    for (int axis = 0; axis < rank; axis++) {
        const int64_t borders[] = {before[axis], shape[axis] - before[axis] - inner.shape[axis]};
        TRY(pad_axis(frame, &inner, axis, borders, value ? value->data : &ZERO));
    }
    return NULL;
}

// For each of `batches`, the blocks of `bytes` that `indices` pick among `size`.
typedef struct {
    const char *source;
    char *target;
    const Tensor *indices;
    int64_t size;
    int64_t bytes;
    int64_t blocks;
    int64_t task_blocks;
} Gather;

static Error gather_blocks(const void *shared, int64_t number) {
    const Gather g = *(const Gather *)shared;
    const int64_t first = number * g.task_blocks;
    const char *batch = g.source + (first / g.indices->count * g.size * g.bytes);
    int64_t place = first % g.indices->count;
    for (int64_t block = first; block < smaller(first + g.task_blocks, g.blocks); block++) {
        const int64_t index = integer_at(g.indices, place);
        const char *const from = batch + ((index < 0 ? index + g.size : index) * g.bytes);
        if (g.bytes == 4) {
            memcpy(g.target + (block * 4), from, 4);
        } else {
            memcpy(g.target + (block * g.bytes), from, (size_t)g.bytes);
        }
        if (++place == g.indices->count) {
            place = 0;
            batch += g.size * g.bytes;
        }
    }
    return NULL;
}

static Error run_gather(Frame *frame) {
    const Tensor *const x = step_input(frame, 0);
    const Tensor *const indices = step_input(frame, 1);
    int axis = 0;
    TRY(read_axis(parameter(frame, 0), x->rank, &axis));
    REQUIRE(has_integers(indices), BAD_PROGRAM);
    const int64_t size = x->shape[axis];
    for (int64_t i = 0; i < indices->count; i++) {
        const int64_t index = integer_at(indices, i);
        REQUIRE(index >= -size && index < size, "Gather: an index is out of bounds");
    }
    const int rank = x->rank - 1 + indices->rank;
    int64_t shape[2 * MAX_RANK] = {};
    for (int each = 0; each < rank; each++) {
        const int inner = each - axis;
        const int outer = inner < 0 ? each : each + 1 - indices->rank;
        shape[each] = inner >= 0 && inner < indices->rank ? indices->shape[inner] : x->shape[outer];
    }
    Tensor *y = NULL;
    TRY(step_output(frame, 0, x->type, rank, shape, &y));
    if (y->count == 0) {
        return NULL;
    }
    const int64_t block = count_of(x->shape, axis + 1, x->rank);
    Gather gather = {x->data,          y->data, indices, size, block * width_of(x->type),
                     y->count / block, 0};
    const int64_t bytes = gather.bytes + GATHER_INDEX_BYTES;
    gather.task_blocks = divide_upwards(task_bytes(frame->call, gather.blocks * bytes), bytes);
    return run_tasks(frame->call, gather_blocks, &gather,
                     divide_upwards(gather.blocks, gather.task_blocks));
}

static Error run_range(Frame *frame) {
    int64_t given[3] = {};
    for (int i = 0; i < 3; i++) {
        const Tensor *const x = step_input(frame, i);
        REQUIRE(has_integers(x) && x->count == 1, MISFIT("Range"));
        given[i] = integer_at(x, 0);
    }
    REQUIRE(given[2], "Range: its step is 0");
    // ONNX Runtime counts in doubles.
    const double steps = __builtin_ceil(((double)given[1] - (double)given[0]) / (double)given[2]);
    REQUIRE(steps < 0x1p62, "Range: it would be too long");
    const int64_t count = steps > 0 ? (int64_t)steps : 0;
    Tensor *y = NULL;
    TRY(step_output(frame, 0, step_input(frame, 0)->type, 1, &count, &y));
    for (int64_t i = 0; i < count; i++) {
        set_integer(y, i, given[0] + (i * given[2]));
    }
    return NULL;
}

// The parameters are the result's type, and whether the second operand is a divisor.
static Error run_arithmetic(Frame *frame) {
    const Operation *const operation = frame->step->operation;
    const int count = operation->required_inputs;
    Integers shape = {};
    for (int i = 0; i < count; i++) {
        const Tensor *const x = step_input(frame, i);
        REQUIRE(has_integers(x), BAD_PROGRAM);
        broadcast(&shape, x->rank, x->shape);
    }
    REQUIRE(is_shape(shape.count, shape.items), MISFIT("integer arithmetic"));
    Tensor *y = NULL;
    TRY(step_output(frame, 0, (int)parameter(frame, 0), shape.count, shape.items, &y));
    REQUIRE(has_integers(y), BAD_PROGRAM);
    int64_t strides[MAX_OPERANDS][MAX_RANK] = {};
    for (int i = 0; i < count; i++) {
        broadcast_strides(step_input(frame, i), y->rank, strides[i]);
    }
    for (int64_t place = 0; place < y->count; place++) {
        int64_t operands[MAX_OPERANDS] = {};
        for (int i = 0; i < count; i++) {
            int64_t offset = 0;
            for (int64_t axis = shape.count - 1, rest = place; axis >= 0 && rest; axis--) {
                offset += rest % shape.items[axis] * strides[i][axis];
                rest /= shape.items[axis];
            }
            operands[i] = integer_at(step_input(frame, i), offset);
        }
        REQUIRE(operands[1] || !parameter(frame, 1), "an integer is divided by zero");
        set_integer(y, place, operation->compute(operands));
    }
    return NULL;
}

// Name, number of operands, and an element of the result.
// clang-format off
#define FOR_EACH_FORMULA(each)                                                                     \
    each(Abs, 1, x[0] < 0 ? -x[0] : x[0])                                                          \
    each(Add, 2, x[0] + x[1])                                                                      \
    each(And, 2, x[0] && x[1])                                                                     \
    each(Cast, 1, x[0])                                                                            \
    each(Div, 2, x[1] == 0 || x[1] == -1 ? -x[0] : x[0] / x[1])                                    \
    each(Equal, 2, x[0] == x[1])                                                                   \
    each(Greater, 2, x[0] > x[1])                                                                  \
    each(GreaterOrEqual, 2, x[0] >= x[1])                                                          \
    each(Less, 2, x[0] < x[1])                                                                     \
    each(LessOrEqual, 2, x[0] <= x[1])                                                             \
    each(Max, 2, x[0] > x[1] ? x[0] : x[1])                                                        \
    each(Min, 2, x[0] < x[1] ? x[0] : x[1])                                                        \
    each(Mod, 2, floored_remainder(x[0], x[1]))                                                    \
    each(Mul, 2, x[0] * x[1])                                                                      \
    each(Neg, 1, -x[0])                                                                            \
    each(Not, 1, !x[0])                                                                            \
    each(Or, 2, x[0] || x[1])                                                                      \
    each(Sub, 2, x[0] - x[1])                                                                      \
    each(Where, 3, x[0] ? x[1] : x[2])
// clang-format on

static int64_t floored_remainder(int64_t a, int64_t b) {
    const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

#define DEFINE_FORMULA(name, count, formula)                                                       \
    static int64_t compute_##name(const int64_t *x) { return (formula); }

FOR_EACH_FORMULA(DEFINE_FORMULA)

// Passes over as many steps as the parameter says.
static Error run_skip(Frame *frame) {
    REQUIRE(parameter(frame, 0) >= 0 && parameter(frame, 0) < frame->region->step_count,
            BAD_PROGRAM);
    frame->next_step += parameter(frame, 0);
    return NULL;
}

static Error run_skip_unless(Frame *frame) {
    const Tensor *const condition = step_input(frame, 0);
    REQUIRE(has_integers(condition) && condition->count == 1, "If: its condition is no scalar");
    return integer_at(condition, 0) ? NULL : run_skip(frame);
}

#define LIST_FORMULA(name, count, formula) {#name, run_arithmetic, (count), 2, compute_##name},

static const Operation OPERATIONS[] = {{"Concat", run_concat, 1, 1, NULL},
                                       {"ConstantOfShape", run_constant_of_shape, 1, 2, NULL},
                                       {"Expand", run_expand, 2, 0, NULL},
                                       {"Flatten", run_flatten, 1, 1, NULL},
                                       {"Gather", run_gather, 2, 1, NULL},
                                       {"Identity", run_identity, 1, 0, NULL},
                                       {"List", run_list, 0, 0, NULL},
                                       {"Pad", run_pad, 2, 1, NULL},
                                       {"Range", run_range, 3, 0, NULL},
                                       {"Reshape", run_reshape, 2, 1, NULL},
                                       {"Shape", run_shape, 1, 2, NULL},
                                       {"Size", run_size, 1, 0, NULL},
                                       {"Skip", run_skip, 0, 1, NULL},
                                       {"SkipUnless", run_skip_unless, 1, 1, NULL},
                                       {"Slice", run_slice, 3, 0, NULL},
                                       {"Split", run_split, 1, 2, NULL},
                                       {"Squeeze", run_squeeze, 1, 0, NULL},
                                       {"Transpose", run_transpose, 1, 0, NULL},
                                       {"Unsqueeze", run_unsqueeze, 2, 0, NULL},
                                       FOR_EACH_FORMULA(LIST_FORMULA)};

const Operation *find_operation(const char *name) {
    for (size_t i = 0; i < sizeof OPERATIONS / sizeof *OPERATIONS; i++) {
        if (strcmp(OPERATIONS[i].name, name) == 0) {
            return &OPERATIONS[i];
        }
    }
    return NULL;
}
