// The kernel library, as generated code sees it.
//
// Generated code comes as block functions, and the library decides the blocks, their order and the
// threads. A block function treats its tensor as a batch of matrices, and does one of three things:
//   a loop nest computes a block of an output;
//   a prologue computes a block of an operand into `tile`;
//   an epilogue takes a block of a matmul's result from `tile`, and finishes it.
#pragma once

#include "call.h"
#include "sizes.h"

// A matmul's right operand is packed into panels of this many columns: [panel][row][PANEL].
#define PANEL 16

// Rows from `row` up to `row_end`, and columns likewise, of one matrix. It is never empty.
typedef struct {
    int64_t batch;
    int64_t row;
    int64_t row_end;
    int64_t column;
    int64_t column_end;
    float *tile;
    int64_t tile_stride;
} Block;

// `frame` holds the tensors and the sizes of the call.
typedef Error (*BlockFunction)(const void *frame, const Block *block);

// A prologue or an epilogue may come with a function that only prefetches what it would read and
// write. The library calls that a tile ahead, so that the memory arrives behind the arithmetic.
INLINE void prefetch(const void *tensor, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)tensor + ((uintptr_t)offset * sizeof(float))), 0,
                       2);
}

// `cost` is about the cycles of one vector of the nest. `is_strided` asks for narrow blocks, in
// which neighbouring rows use the cache lines that a strided load has brought in.
typedef struct {
    const void *frame;
    BlockFunction nest;
    int64_t rows;
    int64_t columns;
    int64_t cost;
    bool is_strided;
} Nest;

Error run_nest(Call *call, const Nest *nest);

// Softmax, or its logarithm, of each row.
typedef struct {
    const float *x;
    float *y;
    int64_t rows;
    int64_t columns;
    bool as_log;
} Softmax;

Error run_softmax(Call *call, const Softmax *softmax);

// Layer normalisation of each row if `is_centred`, and else RMS normalisation. `bias` may be null.
typedef struct {
    const float *x;
    const float *gain;
    const float *bias;
    float *y;
    int64_t rows;
    int64_t columns;
    float epsilon;
    bool is_centred;
} Norm;

Error run_norm(Call *call, const Norm *norm);

// How a layer multiplies in reduced precision. Generated code gives a layer's `format` in place of
// its weights, and the functions in `reduced.h` make the rest of it.
typedef struct Reduction Reduction;

// [rows, depth] times packed weights [depth, columns]. The left operand is read from `left` if
// `is_in_place`, and is otherwise computed by `prologue`.
typedef struct {
    const void *frame;
    int64_t rows;
    int64_t depth;
    int64_t columns;
    bool is_in_place;
    const float *left;
    BlockFunction prologue;
    const void *weights;
    // A `Storage` of `narrow.h`.
    int64_t storage;
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
    const void *format;
    const Reduction *reduction;
} Linear;

Error run_linear(Call *call, const Linear *linear);

// An operand that is computed on demand. If `is_transposed`, its prologue gives its transpose.
typedef struct {
    BlockFunction prologue;
    bool is_transposed;
    BlockFunction prefetch;
} Operand;

// For each of `batches`: [rows, depth] times [depth, columns].
typedef struct {
    const void *frame;
    int64_t batches;
    int64_t rows;
    int64_t depth;
    int64_t columns;
    Operand left;
    Operand right;
    BlockFunction epilogue;
} Matmul;

Error run_matmul(Call *call, const Matmul *matmul);

// For each of `batches`: softmax(scores(query times key)) times value, where the operands are
// [rows, depth], [depth, keys] and [keys, columns]. `scores` changes its tile in place, and may be
// null. If `is_guarded`, a row whose softmax is NaN has weights of zero.
typedef struct {
    const void *frame;
    int64_t batches;
    int64_t rows;
    int64_t depth;
    int64_t keys;
    int64_t columns;
    Operand query;
    Operand key;
    Operand value;
    BlockFunction scores;
    bool is_guarded;
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
    const void *format;
} Attention;

Error run_attention(Call *call, const Attention *attention);
