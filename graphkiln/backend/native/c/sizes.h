// Arithmetic on sizes and indices. Sizes come from the caller's tensors, so none is trusted.
#pragma once

#include "vector_math.h"

// These round downwards. A size of 0 gives 0: no element is then addressed.
OVERLOADED int64_t divide_index(int64_t index, int64_t size) {
    return size <= 0 ? 0 : (index / size) - (index % size < 0);
}

OVERLOADED i64v divide_index(i64v index, i64v size) {
    const i64v truncated = quotient(index, size);
    return truncated + (truncated * size > index);
}

INLINE int64_t divide_upwards(int64_t count, int64_t size) { return (count + size - 1) / size; }

INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// The results of a pooling whose window has `room` to move. ONNX Runtime rounds a lack of room
// towards zero.
INLINE int64_t pooled_size(int64_t room, int64_t stride, bool rounds_up) {
    return 1 + ((room + (rounds_up && room > 0 ? stride - 1 : 0)) / stride);
}

// `active`, for a loop whose bounds are multiples of `unit`. The compiler then drops the masks.
INLINE lanes lanes_in_units(lanes active, int64_t unit) {
    return unit % LANES ? active : ALL_LANES;
}

// The size that two sizes broadcast to, or -1.
INLINE int64_t broadcast_size(int64_t a, int64_t b) {
    if (a == 1 || a == b) {
        return b;
    }
    return b == 1 ? a : -1;
}

// Whether no size is negative, and no product of sizes comes near an overflow.
INLINE bool is_shape(int rank, const int64_t *sizes) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (sizes[axis] < 0 ||
            __builtin_mul_overflow(count, sizes[axis] ? sizes[axis] : 1, &count)) {
            return false;
        }
    }
    return count < (int64_t)1 << 56;
}

// The size that -1 stands for in a Reshape. Beside a 0, ONNX Runtime leaves the zeros out.
INLINE int64_t infer_size(int64_t count, int64_t others, int64_t nonzero_count,
                          int64_t nonzero_others) {
    return others ? count / others : divide_index(nonzero_count, nonzero_others);
}

// The lanes whose number is less than `count`.
INLINE lanes lanes_below(int64_t count) { return count <= 0 ? 0 : first_lanes(count); }

// Where a Slice starts or ends on an axis of `size`.
INLINE int64_t slice_bound(int64_t given, int64_t size, int64_t least, int64_t most) {
    const int64_t place = given < 0 ? given + size : given;
    return smaller(place < least ? least : place, most);
}

INLINE int64_t slice_length(int64_t distance, int64_t step) {
    return distance <= 0 ? 0 : divide_upwards(distance, step);
}
