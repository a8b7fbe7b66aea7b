// A float32 matmul with weights of 4 or 8 bits, which have a scale for each block of rows.
//
// A few rows are bound by reading and converting the weights, and multiply them as they come. More
// rows convert a slice of them to floats once, and use the tile of the float32 matmul on that.
// Both add in the same order, so a row's bits do not depend on how many rows there are.
#include "cut.h"
#include "quantised.h"
#include "tile.h"

#define BLOCK_ROWS 258
#define SLICE_DEPTH 256
// The rows that are unrolled. Every block is a multiple.
#define STEP_DEPTH 4
// About the cycles of converting one weight.
#define CONVERT_CYCLES (2.0 / LANES)
#define SCALES_AHEAD 512
#define BLOCK_PANELS (TILE_COLUMNS / PANEL)

typedef struct {
    const Nbits *nbits;
    const float *left;
    Cut cut;
} Work;

// One block of one panel.
typedef struct {
    const uint8_t *weights;
    f32v scales[PANEL_VECTORS];
    i32v zeros[PANEL_VECTORS];
} Piece;

INLINE i32v load_bytes(const uint8_t *from) {
    u8v bytes;
    __builtin_memcpy(&bytes, from, sizeof bytes);
    return CONVERT(i32v, bytes);
}

// `block` counts through the `blocks` of a panel.
INLINE Piece piece_at(const Nbits *nbits, int64_t panel, int64_t block, int64_t blocks, int bits) {
    const int64_t number =
        (((panel / BLOCK_PANELS * blocks) + block) * BLOCK_PANELS) + (panel % BLOCK_PANELS);
    Piece piece = {.weights = nbits->weights + (number * nbits->block_depth * (PANEL * bits / 8))};
#pragma unroll
    for (int64_t v = 0; v < PANEL_VECTORS; v++) {
        const int64_t place = (number * PANEL) + (v * LANES);
        prefetch(nbits->scales, place + SCALES_AHEAD);
        prefetch(nbits->zeros ? (const void *)nbits->zeros : nbits->scales,
                 (place + SCALES_AHEAD) / 4);
        piece.scales[v] = load_all(nbits->scales + place);
        piece.zeros[v] = nbits->zeros ? load_bytes(nbits->zeros + place) : (i32v)(1 << (bits - 1));
    }
    return piece;
}

// Row `k` from `weights` on, less the zero points.
INLINE f32v steps_at(const uint8_t *weights, int64_t k, int64_t v, i32v zeros, int bits) {
    const i32v bytes = load_bytes(weights + (k * bits / 8 * PANEL) + (v * LANES));
    if (bits == 8) {
        return CONVERT(f32v, bytes - zeros);
    }
    return CONVERT(f32v, (k % 2 ? bytes >> 4 : bytes & 15) - zeros);
}

// So many vectors of sums that one need not wait for the one before, as far as registers allow.
#define MOST_VECTORS 4
#define PANELS(rows) (LANES == 8 && (rows) > 2 ? 1 : MOST_VECTORS / PANEL_VECTORS)

typedef f32v Sums[FEW_ROWS][MOST_VECTORS];

// The rows of the weights from `k` up to `end`, which are in one block.
INLINE void multiply_pieces(const Nbits *nbits, const Piece *pieces, const float *left,
                            int64_t left_stride, int64_t k, int64_t end, Sums sums, int rows,
                            int bits) {
    for (; k < end; k += STEP_DEPTH) {
        const int64_t offset = (k & (nbits->block_depth - 1)) * (PANEL * bits / 8);
#pragma unroll
        for (int64_t step = 0; step < STEP_DEPTH; step++) {
#pragma unroll
            for (int v = 0; v < PANELS(rows) * PANEL_VECTORS; v++) {
                const Piece *const piece = &pieces[v / PANEL_VECTORS];
                const int own = v % PANEL_VECTORS;
                if (step + own == 0) {
                    __builtin_prefetch(
                        (const void *)((uintptr_t)(piece->weights + offset) + STREAM_DISTANCE));
                }
                const f32v weights =
                    steps_at(piece->weights + offset, step, own, piece->zeros[own], bits) *
                    piece->scales[own];
#pragma unroll
                for (int64_t row = 0; row < rows; row++) {
                    sums[row][v] =
                        multiply_add(left[(row * left_stride) + k + step], weights, sums[row][v]);
                }
            }
        }
    }
}

// PANELS(rows) of them. `left` must have whole steps.
INLINE void multiply_panels(const Nbits *nbits, const float *left, int64_t left_stride,
                            int64_t panel, float *result, int rows, int bits) {
    const int shift = __builtin_ctzll((uint64_t)nbits->block_depth);
    const int64_t blocks = divide_upwards(nbits->depth, nbits->block_depth);
    const int64_t length = smaller(nbits->block_depth, SLICE_DEPTH);
    for (int64_t slice = 0; slice < nbits->depth; slice += SLICE_DEPTH) {
        const int64_t end = smaller(slice + SLICE_DEPTH, nbits->depth);
        Sums sums = {0};
        for (int64_t k = slice; k < end; k += length) {
            Piece pieces[MOST_VECTORS / PANEL_VECTORS];
#pragma unroll
            for (int i = 0; i < PANELS(rows); i++) {
                pieces[i] = piece_at(nbits, panel + i, k >> shift, blocks, bits);
            }
            multiply_pieces(nbits, pieces, left, left_stride, k, smaller(k + length, end), sums,
                            rows, bits);
        }
#pragma unroll
        for (int64_t row = 0; row < rows; row++) {
#pragma unroll
            for (int64_t v = 0; v < (int64_t)PANELS(rows) * PANEL_VECTORS; v++) {
                float *const to = result + (row * TILE_COLUMNS) + (v * LANES);
                store_all(to, slice ? sums[row][v] + load_all(to) : sums[row][v]);
            }
        }
    }
}

typedef void (*PanelFunction)(const Nbits *nbits, const float *left, int64_t panel, float *result);

static int64_t left_stride(const Nbits *nbits) {
    return divide_upwards(nbits->depth, STEP_DEPTH) * STEP_DEPTH;
}

#define PANEL_FUNCTION(rows, bits)                                                                 \
    static void multiply_##rows##_by_##bits(const Nbits *nbits, const float *left, int64_t panel,  \
                                            float *result) {                                       \
        multiply_panels(nbits, left, left_stride(nbits), panel, result, rows, bits);               \
    }
#define PANEL_NAME(rows, bits) multiply_##rows##_by_##bits,

FOR_FEW_ROWS(PANEL_FUNCTION, 4)
FOR_FEW_ROWS(PANEL_FUNCTION, 8)

static const PanelFunction PANEL_FUNCTIONS[][FEW_ROWS] = {{FOR_FEW_ROWS(PANEL_NAME, 4)},
                                                          {FOR_FEW_ROWS(PANEL_NAME, 8)}};

static Error multiply_few_rows(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Nbits *const nbits = work->nbits;
    const PanelFunction multiply = PANEL_FUNCTIONS[nbits->bits == 8][nbits->rows - 1];
    _Alignas(CACHE_LINE) float sums[FEW_ROWS * TILE_COLUMNS];
    Block block = block_of_task(&work->cut, number);
    block.tile = sums;
    block.tile_stride = TILE_COLUMNS;
    for (int64_t column = block.column; column < block.column_end;
         column += (int64_t)PANELS(nbits->rows) * PANEL) {
        multiply(nbits, work->left, column / PANEL, sums + (column - block.column));
    }
    return nbits->epilogue(nbits->frame, &block);
}

// Rows from `k` up to `end` of a panel, and on to a whole step, as floats.
INLINE void dequantise(const Nbits *nbits, int64_t panel, int64_t k, int64_t end, float *to,
                       int bits) {
    const int shift = __builtin_ctzll((uint64_t)nbits->block_depth);
    const int64_t blocks = divide_upwards(nbits->depth, nbits->block_depth);
    for (; k < end; k += STEP_DEPTH, to += (int64_t)STEP_DEPTH * PANEL) {
        const Piece piece = piece_at(nbits, panel, k >> shift, blocks, bits);
        const uint8_t *const weights =
            piece.weights + ((k & (nbits->block_depth - 1)) * (PANEL * bits / 8));
#pragma unroll
        for (int64_t step = 0; step < STEP_DEPTH; step++) {
#pragma unroll
            for (int64_t v = 0; v < PANEL_VECTORS; v++) {
                const f32v steps = steps_at(weights, step, v, piece.zeros[v], bits);
                store_all(to + (step * PANEL) + (v * LANES), steps * piece.scales[v]);
            }
        }
    }
}

static void dequantise_slice(const Nbits *nbits, const Block *block, int64_t k, int64_t end,
                             float *to) {
    for (int64_t column = block->column; column < block->column_end; column += PANEL) {
        if (nbits->bits == 8) {
            dequantise(nbits, column / PANEL, k, end, to, 8);
        } else {
            dequantise(nbits, column / PANEL, k, end, to, 4);
        }
        to += (int64_t)SLICE_DEPTH * PANEL;
    }
}

static Error multiply_many_rows(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Nbits *const nbits = work->nbits;
    Block block = block_of_task(&work->cut, number);
    block.tile_stride = TILE_COLUMNS;
    const int64_t first = block.row;
    const int64_t rows = block.row_end - first;
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * TILE_COLUMNS];
    _Alignas(CACHE_LINE) float slice[SLICE_DEPTH * TILE_COLUMNS];
    for (int64_t k = 0; k < nbits->depth; k += SLICE_DEPTH) {
        const int64_t end = smaller(k + SLICE_DEPTH, nbits->depth);
        dequantise_slice(nbits, &block, k, end, slice);
        Tile tile = {.left_stride = left_stride(nbits),
                     .right = slice,
                     .panel_stride = SLICE_DEPTH * PANEL,
                     .depth = end - k,
                     .result_stride = TILE_COLUMNS,
                     .accumulates = k > 0,
                     .ahead = (uintptr_t)slice};
        block.row_end = first;
        for (int64_t each = 0; each < tiles; each++) {
            block.row = block.row_end;
            block.row_end += (rows / tiles) + (each < rows % tiles);
            block.tile = tile.result = sums + ((block.row - first) * TILE_COLUMNS);
            tile.left = work->left + (block.row * tile.left_stride) + k;
            if (end == nbits->depth && nbits->prefetch_epilogue) {
                nbits->prefetch_epilogue(nbits->frame, &block);
            }
            multiply_tile(&tile, block.row_end - block.row, block.column_end - block.column);
            if (end == nbits->depth) {
                TRY(nbits->epilogue(nbits->frame, &block));
            }
        }
    }
    return NULL;
}

static Error multiply(Call *call, const Work *work) {
    const Nbits *const nbits = work->nbits;
    const Task task = nbits->rows <= FEW_ROWS ? multiply_few_rows : multiply_many_rows;
    return run_cut(call, &work->cut, task, work);
}

// Computes whole rows of the left operand, with zeros up to a whole step.
static Error compute_left(const void *shared, const Block *block) {
    const Work *const work = shared;
    const int64_t depth = work->nbits->depth;
    const int64_t stride = left_stride(work->nbits);
    float *const left = (float *)work->left;
    for (int64_t row = block->row; row < block->row_end; row++) {
        __builtin_memset(left + (row * stride) + depth, 0, (size_t)(stride - depth) * sizeof *left);
        if (work->nbits->is_in_place) {
            __builtin_memcpy(left + (row * stride), work->nbits->left + (row * depth),
                             (size_t)depth * sizeof *left);
        }
    }
    const Block rows = {0,     block->row, block->row_end, 0, depth, left + (block->row * stride),
                        stride};
    return work->nbits->is_in_place ? NULL : work->nbits->prologue(work->nbits->frame, &rows);
}

Error run_nbits(Call *call, const Nbits *nbits) {
    if (nbits->rows == 0) {
        return NULL;
    }
    const double depth = (double)nbits->depth;
    Work work = {
        nbits, nbits->left,
        cut_product(call, &(Product){.batches = 1,
                                     .rows = nbits->rows,
                                     .columns = nbits->columns,
                                     .most_rows = BLOCK_ROWS,
                                     .most_columns = TILE_COLUMNS,
                                     .least_columns = nbits->rows <= FEW_ROWS ? MOST_VECTORS * LANES
                                                                              : LEAST_COLUMNS,
                                     .element_cycles = depth * MULTIPLY_CYCLES,
                                     .row_cycles = depth * READ_CYCLES,
                                     .column_cycles = depth * CONVERT_CYCLES})};
    if (nbits->is_in_place && nbits->depth == left_stride(nbits)) {
        return multiply(call, &work);
    }
    const int64_t shape[] = {nbits->rows, left_stride(nbits)};
    float *const left = is_shape(2, shape) ? allocate_floats(shape[0] * shape[1]) : NULL;
    if (!left) {
        return OUT_OF_MEMORY;
    }
    work.left = left;
    Error error = run_nest(call, &(Nest){&work, compute_left, shape[0], 1, shape[1], false});
    error = error ? error : multiply(call, &work);
    release_scratch(left);
    return error;
}
