// An integer matmul with weights that were packed at compile time.
//
// The left operand is first copied into bands of rows, in the form that the CPU's instructions
// take. A task is then some bands by one strip of the weights, which stays in the cache meanwhile.
#include "cut.h"
#include "quantised_bands.h"

#define BLOCK_BANDS 22
// About the cycles of preparing one activation.
#define PREPARE_CYCLES 1.0

typedef struct {
    const Qgemm *qgemm;
    const uint8_t *left;
    // Of `left` as unsigned bytes.
    int32_t zero;
    BandLayout layout;
    int64_t band_count;
    Band *bands;
    int64_t parts;
    int64_t strips;
} Work;

static Error prepare_band(const Work *work, int64_t number) {
    const Qgemm *const qgemm = work->qgemm;
    const int64_t depth = qgemm->depth;
    const int64_t first = part_start(qgemm->rows, work->band_count, number);
    const int64_t height = part_start(qgemm->rows, work->band_count, number + 1) - first;
    const uint8_t *const end = work->left + (qgemm->left_rows * depth);
    Band *const band = open_band(&work->layout, work->bands, work->band_count, number, height);
    for (int64_t row = 0; row < height; row++) {
        int64_t source = first + row;
        if (qgemm->source) {
            const Block block = {.row = source, .row_end = source + 1, .tile = (float *)&source};
            TRY(qgemm->source(qgemm->frame, &block));
        }
        const uint8_t *const from = work->left + (source * depth);
        RowWriter writer = begin_row(band, row, depth, qgemm->is_signed);
        append(&writer, from, depth, end);
        end_row(band, row, depth, &writer);
    }
#ifdef __x86_64__
    if (!band->method) {
        choose_method(band, depth, (const WeightBounds *)qgemm->bounds);
    }
#endif
    return NULL;
}

static Error prepare_part(const void *shared, int64_t part) {
    const Work *const work = shared;
    const int64_t end = part_start(work->band_count, work->parts, part + 1);
    for (int64_t number = part_start(work->band_count, work->parts, part); number < end; number++) {
        TRY(prepare_band(work, number));
    }
    return NULL;
}

static Error multiply_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Qgemm *const qgemm = work->qgemm;
    const int64_t first = part_start(work->band_count, work->parts, number / work->strips);
    const int64_t end = part_start(work->band_count, work->parts, (number / work->strips) + 1);
    const int64_t strip = number % work->strips;
    const int64_t strip_bytes = padded_depth(qgemm->depth) * STRIP_COLUMNS;
    _Alignas(CACHE_LINE) int32_t sums[BAND_ROWS * STRIP_COLUMNS];
    Block block = {.row_end = part_start(qgemm->rows, work->band_count, first),
                   .column = strip * STRIP_COLUMNS,
                   .column_end = smaller((strip + 1) * STRIP_COLUMNS, qgemm->columns),
                   .tile = (float *)sums,
                   .tile_stride = STRIP_COLUMNS};
    // The bands share the prefetching of the next strip.
    const int64_t step = smaller(CACHE_LINE, divide_upwards(STRIP_COLUMNS * QUAD, end - first));
    IntegerTile tile = {
        .right = qgemm->weights + (strip * strip_bytes),
        .quads = padded_depth(qgemm->depth) / QUAD,
        .sums = sums,
        .columns = block.column_end - block.column,
        .ahead = (uintptr_t)(qgemm->weights + ((strip + 1) % work->strips * strip_bytes)),
        .ahead_step = (uintptr_t)step};
    for (const Band *band = work->bands + first; band < work->bands + end; band++) {
        block.row = block.row_end;
        block.row_end += band->height;
        tile.left = band->left;
        tile.left_stride = band->left_stride;
        tile.run_quads = band->run_quads;
        tile.starts = band->starts;
        if (qgemm->prefetch_epilogue) {
            qgemm->prefetch_epilogue(qgemm->frame, &block);
        }
        start_sums(&tile, band, qgemm->column_terms + (2 * block.column), work->zero);
        band->method[band->height - 1](&tile);
        TRY(qgemm->epilogue(qgemm->frame, &block));
        tile.ahead += (uintptr_t)(step * tile.quads);
    }
    return NULL;
}

static Error prepare_and_multiply(Call *call, Work work) {
    const Qgemm *const qgemm = work.qgemm;
    const double depth = (double)qgemm->depth;
    const double preparing = (double)qgemm->rows * depth * PREPARE_CYCLES;
    work.parts =
        smaller((int64_t)(preparing / (double)task_cycles(call, preparing)) + 1, work.band_count);
    TRY(run_tasks(call, prepare_part, &work, work.parts));
    const Cut cut = cut_product(call, &(Product){.batches = 1,
                                                 .rows = qgemm->rows,
                                                 .columns = qgemm->columns,
                                                 .most_rows = (int64_t)BLOCK_BANDS * BAND_ROWS,
                                                 .most_columns = STRIP_COLUMNS,
                                                 .least_columns = STRIP_COLUMNS,
                                                 .element_cycles = depth * MULTIPLY_CYCLES / 2,
                                                 .row_cycles = depth * READ_CYCLES / QUAD,
                                                 .column_cycles = depth * READ_CYCLES / QUAD});
    work.parts = cut.row_blocks;
    return run_cut(call, &cut, multiply_block, &work);
}

static Error multiply_bytes(Call *call, const Qgemm *qgemm, const uint8_t *left, uint8_t zero) {
    Work work = {.qgemm = qgemm,
                 .left = left,
                 .zero = qgemm->is_signed ? zero ^ 128 : zero,
                 .layout = band_layout(dot_product_method(), qgemm->depth),
                 .band_count = divide_upwards(qgemm->rows, BAND_ROWS),
                 .strips = divide_upwards(qgemm->columns, STRIP_COLUMNS)};
    work.bands = allocate_bands(&work.layout, work.band_count);
    const Error error = work.bands ? prepare_and_multiply(call, work) : OUT_OF_MEMORY;
    release_scratch(work.bands);
    return error;
}

Error run_qgemm(Call *call, const Qgemm *qgemm) {
    if (qgemm->rows == 0) {
        return NULL;
    }
    uint8_t zero = qgemm->zero ? *(const uint8_t *)qgemm->zero : 0;
    if (!qgemm->found_scale) {
        return multiply_bytes(call, qgemm, qgemm->left, zero);
    }
    const int64_t count = qgemm->left_rows * qgemm->depth;
    uint8_t *const left = take_scratch(count);
    if (!left) {
        return OUT_OF_MEMORY;
    }
    Error error =
        run_quantise(call, &(Quantise){qgemm->left, count, left, qgemm->found_scale, &zero});
    error = error ? error : multiply_bytes(call, qgemm, left, zero);
    release_scratch(left);
    return error;
}
