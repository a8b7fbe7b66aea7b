// A Linear whose weights have 4 bits, for the few rows of a decoder's step.
//
// Converting such weights to floats takes longer than reading them. So the activations are rounded
// to bytes instead, and the products of a block of channels are added as integers. A weight is
// `step * scale + offset`, so the block's share of a result is
//
//     (scale * the row's scale) * the sum of products + offset * (the sum of the row's block)
#include "cpu.h"
#include "cut.h"
#include "reduced_products.h"

#define BLOCK_DEPTH 32
#define BLOCK_WORDS (BLOCK_DEPTH / 8)
#define BLOCK_PANELS (TILE_COLUMNS / PANEL)
#define TASK_ROWS 96
#define LOW_NIBBLES 0x0f0f0f0f

// One block of one panel. The weights are [group of TILE_COLUMNS][block][panel].
typedef struct {
    // Two bfloat16: the scale, and below it the offset.
    uint32_t ranges[PANEL];
    // Each byte has a channel of the block's first half, and above it one of the second.
    uint32_t steps[BLOCK_WORDS][PANEL];
} Piece;

// One block of one row.
typedef struct {
    int32_t bytes[2 * BLOCK_WORDS];
    float scale;
    float sum;
} Rounded;

typedef struct {
    const Linear *linear;
    const Piece *pieces;
    int64_t blocks;
    // Room for the prologue's results.
    float *computed;
    Rounded *left;
    Cut cut;
} Work;

// A block that holds a NaN or an infinity gets a scale that is not finite.
INLINE void round_block(const float *from, int64_t count, Rounded *to) {
    f32v x[BLOCK_DEPTH / LANES];
    i32v peaks = 0;
#pragma unroll
    for (int64_t v = 0; v < BLOCK_DEPTH / LANES; v++) {
        x[v] = load_part(from + (v * LANES), lanes_below(count - (v * LANES)));
        peaks = GREATER(peaks, magnitude_bits(x[v]));
    }
    const int32_t peak = __builtin_reduce_max(peaks);
    const float exact = BITS(float, peak) / INT8_MAX;
    const float scale = exact < LEAST_SCALE ? LEAST_SCALE : exact;
    const f32v inverse = 1 / scale;
    i32v sums = 0;
#pragma unroll
    for (int64_t v = 0; v < BLOCK_DEPTH / LANES; v++) {
        const i32v steps =
            BITS(i32v, multiply_add(x[v], inverse, ROUNDER)) - BITS(int32_t, ROUNDER);
        const u8v bytes = CONVERT(u8v, steps);
        __builtin_memcpy((char *)to->bytes + (v * LANES), &bytes, sizeof bytes);
        sums += steps;
    }
    to->scale = scale;
    to->sum = scale * (float)__builtin_reduce_add(sums);
}

static Error round_left(const void *shared, const Block *block) {
    const Work *const work = shared;
    const Linear *const linear = work->linear;
    const int64_t depth = linear->depth;
    if (!linear->is_in_place) {
        float *const to = work->computed + (block->row * depth);
        TRY(linear->prologue(linear->frame,
                             &(Block){0, block->row, block->row_end, 0, depth, to, depth}));
    }
    const float *const left = linear->is_in_place ? linear->left : work->computed;
    for (int64_t row = block->row; row < block->row_end; row++) {
        for (int64_t each = 0; each < work->blocks; each++) {
            const int64_t k = each * BLOCK_DEPTH;
            round_block(left + (row * depth) + k, depth - k,
                        &work->left[(row * work->blocks) + each]);
        }
    }
    return NULL;
}

// Adds one vector of a piece's columns, times a block of each row, to `sums`.
INLINE void multiply_piece(const Piece *piece, int64_t column, const Rounded *left, int64_t blocks,
                           float *sums, int rows, Multiplier multiplier) {
    i32v products[FEW_ROWS][2] = {0};
#pragma unroll
    for (int word = 0; word < BLOCK_WORDS; word++) {
        const u32v both = BITS(u32v, load_all((const float *)piece->steps[word] + column));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const i32v steps = BITS(i32v, (both >> (4 * half)) & LOW_NIBBLES);
#pragma unroll
            for (int row = 0; row < rows; row++) {
                const int32_t bytes = left[row * blocks].bytes[(half * BLOCK_WORDS) + word];
                i32v *const own = &products[row][rows == 1 ? half : 0];
                *own = add_int8_products(*own, steps, bytes, multiplier);
            }
        }
    }
    const u32v ranges = BITS(u32v, load_all((const float *)piece->ranges + column));
    const f32v scales = BITS(f32v, ranges >> 16 << 16);
    const f32v offsets = BITS(f32v, ranges << 16);
#pragma unroll
    for (int64_t row = 0; row < rows; row++) {
        const Rounded *const own = &left[row * blocks];
        float *const to = sums + (row * TILE_COLUMNS);
        const f32v whole = CONVERT(f32v, products[row][0] + products[row][1]);
        const f32v shifted = multiply_add(own->sum, offsets, load_all(to));
        store_all(to, multiply_add(whole, own->scale * scales, shifted));
    }
}

// One group of columns, into a tile that is TILE_COLUMNS wide.
INLINE void multiply_group(const Piece *piece, const Rounded *left, int64_t blocks, float *sums,
                           int rows, Multiplier multiplier) {
    __builtin_memset(sums, 0, (size_t)rows * TILE_COLUMNS * sizeof *sums);
    for (int64_t block = 0; block < blocks; block++) {
        for (int64_t panel = 0; panel < BLOCK_PANELS; panel++, piece++) {
#pragma unroll
            for (uintptr_t line = 0; line < sizeof *piece; line += CACHE_LINE) {
                __builtin_prefetch((const void *)((uintptr_t)piece + line + STREAM_DISTANCE));
            }
#pragma unroll
            for (int64_t column = 0; column < PANEL; column += LANES) {
                multiply_piece(piece, column, left + block, blocks, sums + (panel * PANEL) + column,
                               rows, multiplier);
            }
        }
    }
}

INLINE Error multiply_block(const Work *work, int64_t number, Multiplier multiplier) {
    const Linear *const linear = work->linear;
    _Alignas(CACHE_LINE) float sums[FEW_ROWS * TILE_COLUMNS];
    Block block = block_of_task(&work->cut, number);
    block.tile = sums;
    block.tile_stride = TILE_COLUMNS;
    const Piece *const group = work->pieces + (block.column / PANEL * work->blocks);
    for (const int64_t end = block.row_end; block.row < end; block.row = block.row_end) {
        const Rounded *const left = work->left + (block.row * work->blocks);
        if (end - block.row >= FEW_ROWS) {
            block.row_end = block.row + FEW_ROWS;
            multiply_group(group, left, work->blocks, sums, FEW_ROWS, multiplier);
        } else {
            block.row_end = block.row + 1;
            multiply_group(group, left, work->blocks, sums, 1, multiplier);
        }
        TRY(linear->epilogue(linear->frame, &block));
    }
    return NULL;
}

// Two products of 4 bits and a byte always fit 16 bits.
static Error multiply_anywhere(const void *work, int64_t number) {
    return multiply_block(work, number, IS_X86 ? IN_PAIRS : PLAIN);
}

static Error multiply_by_dot(const void *work, int64_t number) {
    return multiply_block(work, number, DOT);
}

Error run_with_nibbles(Call *call, const Linear *linear, const Format *format) {
    if (linear->rows == 0) {
        return NULL;
    }
    const int64_t blocks = divide_upwards(linear->depth, BLOCK_DEPTH);
    const int64_t words = blocks * (int64_t)(sizeof(Rounded) / sizeof(float));
    const int64_t shape[] = {linear->rows, words + (linear->is_in_place ? 0 : linear->depth)};
    float *const room = is_shape(2, shape) ? allocate_floats(shape[0] * shape[1]) : NULL;
    if (!room) {
        return OUT_OF_MEMORY;
    }
    const double depth = (double)linear->depth;
    const Product product = {.batches = 1,
                             .rows = linear->rows,
                             .columns = linear->columns,
                             .most_rows = TASK_ROWS,
                             .most_columns = TILE_COLUMNS,
                             .least_columns = TILE_COLUMNS,
                             .element_cycles = depth * MULTIPLY_CYCLES / 2,
                             .row_cycles = depth * READ_CYCLES / 4,
                             .column_cycles = depth * READ_CYCLES / 6};
    const Work work = {.linear = linear,
                       .pieces = list_of(format, format->weights),
                       .blocks = blocks,
                       .computed = room + (linear->rows * words),
                       .left = (Rounded *)room,
                       .cut = cut_product(call, &product)};
    const Extensions has = cpu_extensions();
    const bool has_dot = has.dot_product || (LANES == 16 ? has.vnni_512 : has.vnni_256);
    Error error = run_nest(call, &(Nest){&work, round_left, linear->rows, 1, linear->depth, false});
    if (!error) {
        error = run_cut(call, &work.cut, has_dot ? multiply_by_dot : multiply_anywhere, &work);
    }
    release_scratch(room);
    return error;
}
