// Where the elements of a resized or mirrored axis come from. Coordinates are floats, as in ONNX
// Runtime, so that a tie between two elements goes the same way.
#pragma once

#include "sizes.h"

enum { ASYMMETRIC, HALF_PIXEL, PYTORCH_HALF_PIXEL, ALIGN_CORNERS };
enum { FLOOR, CEIL, ROUND_PREFER_FLOOR, ROUND_PREFER_CEIL };
// A coordinate this near the middle of two elements has missed it by rounding, and is a tie.
#define TIE_WIDTH 1e-6F

typedef struct {
    int64_t coordinates;
    int64_t size;
    int64_t results;
    float scale;
} Mapping;

INLINE bool can_resize(int64_t size, int64_t results) { return size > 0 || results == 0; }

INLINE int64_t scaled_size(int64_t size, float scale) { return (int64_t)(scale * (float)size); }

// A `scale` of 0 follows from the sizes.
INLINE Mapping mapping_of(int64_t coordinates, int64_t size, int64_t results, float scale) {
    return (Mapping){coordinates, size, results, scale ? scale : (float)results / (float)size};
}

INLINE float coordinate_of(int64_t place, Mapping axis) {
    const float x = (float)place;
    float at = ((x + 0.5F) / axis.scale) - 0.5F;
    if (axis.scale == 1 || axis.coordinates == ASYMMETRIC) {
        at = x / axis.scale;
    } else if (axis.coordinates != HALF_PIXEL && axis.results == 1) {
        at = 0;
    } else if (axis.coordinates == ALIGN_CORNERS) {
        at = x * (float)(axis.size - 1) / (float)(axis.results - 1);
    }
    const float last = (float)(axis.size - 1);
    return at > 0 ? (at < last ? at : last) : 0;
}

OVERLOADED int64_t nearest_place(int64_t place, Mapping axis, int64_t rounding) {
    const float at = coordinate_of(place, axis);
    const int64_t before = (int64_t)at;
    const float rest = at - (float)before;
    const bool is_tie = __builtin_fabsf(rest - 0.5F) <= TIE_WIDTH;
    const bool is_nearer = is_tie ? rounding == ROUND_PREFER_CEIL : rest > 0.5F;
    const bool is_after = rounding == CEIL ? rest > 0 : rounding != FLOOR && is_nearer;
    return smaller(before + is_after, axis.size - 1);
}

// Of the element before (0) or after (1) a coordinate.
OVERLOADED int64_t neighbour_place(int64_t place, Mapping axis, int64_t side) {
    return smaller((int64_t)coordinate_of(place, axis) + side, axis.size - 1);
}

OVERLOADED f32v neighbour_weight(int64_t place, Mapping axis, int64_t side) {
    const int64_t other = neighbour_place(place, axis, 1 - side);
    const bool is_one = other == neighbour_place(place, axis, side);
    return is_one ? 0.5F : __builtin_fabsf(coordinate_of(place, axis) - (float)other);
}

#define IN_EACH_LANE(Result, function, first)                                                      \
    static __attribute__((overloadable, unused, noinline)) Result function(                        \
        i64v places, Mapping axis, int64_t choice) {                                               \
        Result all = 0;                                                                            \
        for (int lane = 0; lane < LANES; lane++) {                                                 \
            all[lane] = function(places[lane], axis, choice) first;                                \
        }                                                                                          \
        return all;                                                                                \
    }

IN_EACH_LANE(i64v, nearest_place, )
IN_EACH_LANE(i64v, neighbour_place, )
IN_EACH_LANE(f32v, neighbour_weight, [0])

// The element that stands at `place` of a padded axis, whose padding is shorter than `size`.
OVERLOADED int64_t mirrored_place(int64_t place, int64_t size) {
    return place < 0 ? -place : smaller(place, (2 * (size - 1)) - place);
}

OVERLOADED i64v mirrored_place(i64v place, int64_t size) {
    return __builtin_elementwise_min(__builtin_elementwise_abs(place), (2 * (size - 1)) - place);
}

OVERLOADED int64_t edge_place(int64_t place, int64_t size) {
    return smaller(larger(place, 0), size - 1);
}

OVERLOADED i64v edge_place(i64v place, int64_t size) {
    return __builtin_elementwise_min(__builtin_elementwise_max(place, (i64v)0), (i64v)(size - 1));
}
