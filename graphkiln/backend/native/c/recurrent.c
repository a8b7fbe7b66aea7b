// LSTM and GRU.
//
// The inputs of a window of steps are projected by one matmul. Each step then multiplies the hidden
// state by one block of weights after another, and finishes that block's units from the tile.
//
// Sequences and directions do not depend on each other. While the state's weights fit into a core's
// cache, a task takes a few sequences through the whole window, and threads never wait for one
// another. Larger weights are shared out instead, anew for each step.
#include "recurrent.h"

#include "cut.h"
#include "tile.h"

#define PANEL_VECTORS (PANEL / LANES)
#define MAX_GATES 4
#define BLOCK_COLUMNS ((int64_t)MAX_GATES * PANEL)
// A window has at least this many rows, or this many floats if that is more. Its projections are
// then still in the cache when their steps come.
#define WINDOW_ROWS 48
#define WINDOW_FLOATS (1 << 14)
// Up to this many of the state's weights stay in a second-level cache.
#define CACHED_WEIGHTS (1 << 17)
// Below this many multiplications, waking a thread costs more than it gains.
#define PARALLEL_WORK (1 << 18)
// Loading a weight takes as long as multiplying it by this many rows.
#define LOAD_ROWS 4
// The most rows of a task that has only some of the weights.
#define TASK_ROWS 24
// A tile of up to this many rows has too few sums to keep the multipliers busy.
#define FEW_SEQUENCES 2

// result = left times panels, in rows of BLOCK_COLUMNS. Where rows and panels are too few to hide
// the latency of an addition, the depth is dealt out among several sums.
INLINE void multiply_few(const float *left, int64_t stride, const float *right, int64_t depth,
                         float *result, int rows, int panels) {
    const int ways = rows * panels > 2 ? 1 : MAX_GATES / (rows * panels);
    const int vectors = panels * PANEL_VECTORS;
    f32v sums[MAX_GATES][FEW_SEQUENCES][MAX_GATES * PANEL_VECTORS] = {0};
    for (int64_t first = 0; first < depth; first += ways) {
#pragma unroll
        for (int way = 0; way < ways; way++) {
            const int64_t k = first + way;
            if (k >= depth) {
                break;
            }
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                const int64_t line = (v / PANEL_VECTORS * depth) + k;
                const f32v b = load_all(right + (line * PANEL) + (v % PANEL_VECTORS * LANES));
#pragma unroll
                for (int row = 0; row < rows; row++) {
                    const f32v a = left[(row * stride) + k];
                    sums[way][row][v] = multiply_add(a, b, sums[way][row][v]);
                }
            }
        }
    }
#pragma unroll
    for (int64_t row = 0; row < rows; row++) {
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
#pragma unroll
            for (int way = 1; way < ways; way++) {
                sums[0][row][v] += sums[way][row][v];
            }
            store_all(result + (row * BLOCK_COLUMNS) + (v * LANES), sums[0][row][v]);
        }
    }
}

// The same for up to TILE_ROWS rows and MAX_GATES panels. `ahead` is null, or a panel to prefetch.
static void multiply(const float *left, int64_t stride, const float *right, int64_t depth,
                     float *result, int64_t rows, int64_t panels, const float *ahead) {
    if (rows > FEW_SEQUENCES) {
        const Tile tile = {.left = left,
                           .left_stride = stride,
                           .right = right,
                           .panel_stride = depth * PANEL,
                           .depth = depth,
                           .result = result,
                           .result_stride = BLOCK_COLUMNS,
                           .ahead = (uintptr_t)(ahead ? ahead : left),
                           .ahead_step = ahead ? CACHE_LINE : 0};
        multiply_tile(&tile, rows, panels * PANEL);
    } else if (rows == 1 && panels == 4) {
        multiply_few(left, stride, right, depth, result, 1, 4);
    } else if (rows == 1 && panels == 3) {
        multiply_few(left, stride, right, depth, result, 1, 3);
    } else {
        for (int64_t panel = 0; panel < panels; panel += 2) {
            const float *const from = right + (panel * depth * PANEL);
            float *const to = result + (panel * PANEL);
            const bool is_pair = panel + 1 < panels;
            if (rows == 1 && is_pair) {
                multiply_few(left, stride, from, depth, to, 1, 2);
            } else if (rows == 1) {
                multiply_few(left, stride, from, depth, to, 1, 1);
            } else if (is_pair) {
                multiply_few(left, stride, from, depth, to, 2, 2);
            } else {
                multiply_few(left, stride, from, depth, to, 2, 1);
            }
        }
    }
}

// One direction of a layer. Its states have a row of `width` floats for each sequence.
typedef struct {
    const Recurrent *layer;
    int64_t number;
    bool is_reversed;
    int64_t gates;
    int64_t width;
    // Those of the longest sequence.
    int64_t steps;
    // The inputs' share of each gate, for the times from `first_time` on.
    float *projected;
    int64_t first_time;
    // A step reads one of these and writes the other.
    float *hidden[2];
    // An LSTM's cell state. A GRU keeps its reset gate here, or the state that this has let
    // through.
    float *cell;
} Direction;

// The state's weights for one gate of the block of units at `unit`.
static const float *panel_of(const Direction *d, int64_t unit, int64_t gate) {
    const int64_t column = (((d->number * d->width) + unit) * d->gates) + (gate * PANEL);
    return d->layer->state_weights + (column * d->layer->units);
}

static int64_t length_of(const Recurrent *layer, int64_t row) {
    return layer->lengths ? layer->lengths[row] : layer->steps;
}

static Error keep_projection(const void *frame, const Block *block) {
    const Direction *const d = frame;
    for (int64_t row = block->row; row < block->row_end; row++) {
        const float *const from = block->tile + ((row - block->row) * block->tile_stride);
        float *const to = d->projected + (row * d->gates * d->width) + block->column;
        for (int64_t column = 0; column < block->column_end - block->column; column += LANES) {
            store_all(to + column, load_all(from + column));
        }
    }
    return NULL;
}

// Projects the inputs of the steps from `first` up to `end`.
static Error project(Call *call, Direction *d, int64_t first, int64_t end) {
    const Recurrent *const layer = d->layer;
    const int64_t rows = (end - first) * layer->batch;
    const int64_t depth = layer->inputs;
    const int64_t columns = d->gates * d->width;
    const float *const weights = layer->input_weights + (d->number * columns * depth);
    d->first_time = d->is_reversed ? d->steps - end : first;
    const float *const x = layer->x + (d->first_time * layer->batch * depth);
    if (rows > FEW_SEQUENCES || depth * columns > CACHED_WEIGHTS) {
        return run_linear(call, &(Linear){.frame = d,
                                          .rows = rows,
                                          .depth = depth,
                                          .columns = columns,
                                          .is_in_place = true,
                                          .left = x,
                                          .weights = weights,
                                          .epilogue = keep_projection});
    }
    _Alignas(CACHE_LINE) float sums[FEW_SEQUENCES * BLOCK_COLUMNS] = {0};
    for (int64_t column = 0; column < columns; column += BLOCK_COLUMNS) {
        const int64_t count = smaller(BLOCK_COLUMNS, columns - column);
        multiply(x, depth, weights + (column * depth), depth, sums, rows, count / PANEL, NULL);
        TRY(keep_projection(d, &(Block){0, 0, rows, column, column + count, sums, BLOCK_COLUMNS}));
    }
    return NULL;
}

// The least float for which `bounded_tanh` gives 1. It gives no more than that below it.
#define TANH_LIMIT 8.03959084F

// A minimax fit for |x| <= TANH_LIMIT, with a relative error of up to 3e-7. A step waits for its
// gates, and this takes half as long as `vector_tanh`.
INLINE f32v bounded_tanh(f32v x) {
    const f32v square = x * x;
    return x *
           POLYNOMIAL(square, 1.0F, 0.133839801F, 0.00349899614F, 2.06612622e-05F,
                      1.34198226e-08F) /
           POLYNOMIAL(square, 1.0F, 0.46717301F, 0.0258902069F, 0.000329103845F, 7.80472931e-07F);
}

// What the inputs of activations are clamped to.
typedef struct {
    float of_sigmoid;
    float of_tanh;
    bool clips_nan;
} Bounds;

INLINE f32v clamped(f32v x, float bound, bool clips_nan) {
    return above(-bound, clips_nan ? below(x, bound) : below(bound, x));
}

// Its error is small beside 1, as ONNX Runtime's is, and it is never subnormal.
INLINE f32v gate_sigmoid(f32v x, Bounds bounds) {
    const f32v half = clamped(x, bounds.of_sigmoid, bounds.clips_nan) * 0.5F;
    return multiply_add(bounded_tanh(half), 0.5F, 0.5F);
}

INLINE f32v gate_tanh(f32v x, Bounds bounds) {
    return bounded_tanh(clamped(x, bounds.of_tanh, bounds.clips_nan));
}

// A vector of units of one sequence at one step. The first three have a panel for each gate.
typedef struct {
    const float *product;
    // The inputs' share. The first half of a step leaves here what the second needs.
    float *gates;
    const float *vectors;
    const float *hidden;
    float *cell;
} Units;

// The places of the gates among those panels.
enum { INPUT, OUTPUT, FORGET, CELL };
enum { UPDATE, RESET, CANDIDATE, CANDIDATE_STATE_BIAS };

INLINE f32v of_gate(const float *panels, int64_t gate) { return load_all(panels + (gate * PANEL)); }

INLINE f32v gate_sum(Units u, int64_t gate) {
    return of_gate(u.gates, gate) + of_gate(u.vectors, gate) + of_gate(u.product, gate);
}

INLINE f32v peeping(Units u, int64_t gate, f32v cell, bool has_peepholes) {
    const f32v sum = gate_sum(u, gate);
    return has_peepholes ? multiply_add(of_gate(u.vectors, MAX_GATES + gate), cell, sum) : sum;
}

// A GRU that resets its state before the product needs all of it for that, so it takes two passes.
typedef enum { LSTM_PASS, PEEPHOLE_PASS, GRU_PASS, GRU_GATES_PASS, GRU_CANDIDATE_PASS } Pass;

// A step has two halves, of which the second waits for the first. Done for a whole tile in turn,
// they leave the core enough independent work.
INLINE void open_gates(Units u, Bounds bounds, Pass pass) {
    if (pass == LSTM_PASS || pass == PEEPHOLE_PASS) {
        const bool peeps = pass == PEEPHOLE_PASS;
        const f32v old = load_all(u.cell);
        const f32v input = gate_sigmoid(peeping(u, INPUT, old, peeps), bounds);
        const f32v forget = gate_sigmoid(peeping(u, FORGET, old, peeps), bounds);
        const f32v added = input * gate_tanh(gate_sum(u, CELL), bounds);
        store_all(u.cell, multiply_add(forget, old, added));
    } else {
        const f32v update = gate_sigmoid(gate_sum(u, UPDATE), bounds);
        const f32v reset = gate_sigmoid(gate_sum(u, RESET), bounds);
        store_all(u.gates, update);
        store_all(u.cell, pass == GRU_PASS ? reset : reset * load_all(u.hidden));
    }
}

INLINE f32v next_hidden(Units u, Bounds bounds, Pass pass) {
    const f32v cell = load_all(u.cell);
    if (pass == LSTM_PASS || pass == PEEPHOLE_PASS) {
        const f32v output = gate_sigmoid(peeping(u, OUTPUT, cell, pass == PEEPHOLE_PASS), bounds);
        return output * bounded_tanh(clamped(cell, TANH_LIMIT, false));
    }
    f32v share = of_gate(u.product, CANDIDATE);
    if (pass == GRU_PASS) {
        share = cell * (share + of_gate(u.vectors, CANDIDATE_STATE_BIAS));
    }
    const f32v sum = of_gate(u.gates, CANDIDATE) + of_gate(u.vectors, CANDIDATE) + share;
    const f32v update = of_gate(u.gates, UPDATE);
    return multiply_add(update, load_all(u.hidden), (1.0F - update) * gate_tanh(sum, bounds));
}

// A block of units of the sequences of one tile, at one step.
typedef struct {
    // Those of its first sequence.
    Units first;
    int64_t rows;
    int64_t gates_stride;
    int64_t state_stride;
    // A bit for each sequence that has not ended.
    uint32_t running;
    Bounds bounds;
    float *next;
    float *y;
    int64_t y_stride;
    // How many of the block's units the layer has.
    int64_t count;
} Step;

INLINE Units units_at(const Step *s, int64_t row, int64_t lane) {
    const int64_t state = (row * s->state_stride) + lane;
    return (Units){s->first.product + (row * BLOCK_COLUMNS) + lane,
                   s->first.gates + (row * s->gates_stride) + lane, s->first.vectors + lane,
                   s->first.hidden + state, s->first.cell + state};
}

// With a constant `pass`, the loops have no branches but the predictable ones.
INLINE void finish_tile(Step s, Pass pass) {
    for (int64_t row = 0; row < s.rows && pass != GRU_CANDIDATE_PASS; row++) {
        if (s.running >> row & 1) {
#pragma unroll
            for (int64_t lane = 0; lane < PANEL; lane += LANES) {
                open_gates(units_at(&s, row, lane), s.bounds, pass);
            }
        }
    }
    for (int64_t row = 0; row < s.rows && pass != GRU_GATES_PASS; row++) {
        const bool is_running = s.running >> row & 1;
#pragma unroll
        for (int64_t lane = 0; lane < PANEL; lane += LANES) {
            const Units u = units_at(&s, row, lane);
            const f32v hidden = is_running ? next_hidden(u, s.bounds, pass) : load_all(u.hidden);
            store_all(s.next + (row * s.state_stride) + lane, hidden);
            if (s.y && lane < s.count) {
                store_part(s.y + (row * s.y_stride) + lane, is_running ? hidden : (f32v)0,
                           first_lanes(s.count - lane));
            }
        }
    }
}

// Takes the block of units at `unit` through a pass, for `rows` sequences from `row` on.
static void advance_tile(const Direction *d, int64_t step, Pass pass, int64_t unit, int64_t row,
                         int64_t rows, const float *ahead) {
    const Recurrent *const layer = d->layer;
    const int64_t width = d->width;
    const int64_t time = d->is_reversed ? d->steps - 1 - step : step;
    const int64_t state = (row * width) + unit;
    const int64_t window_row = ((time - d->first_time) * layer->batch) + row;
    const int64_t y_row = (((time * layer->directions) + d->number) * layer->batch) + row;
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * BLOCK_COLUMNS];
    Step s = {.first = {.product = sums,
                        .gates = d->projected + (((window_row * width) + unit) * d->gates),
                        .vectors = layer->vectors + (((d->number * width) + unit) * UNIT_VECTORS),
                        .hidden = d->hidden[step % 2] + state,
                        .cell = d->cell + state},
              .rows = rows,
              .gates_stride = d->gates * width,
              .state_stride = width,
              .bounds = {__builtin_fminf(layer->clip, 2 * TANH_LIMIT),
                         __builtin_fminf(layer->clip, TANH_LIMIT), layer->clips_nan},
              .next = d->hidden[(step + 1) % 2] + state,
              .y = layer->y ? layer->y + (y_row * layer->units) + unit : NULL,
              .y_stride = layer->units,
              .count = layer->units - unit};
    for (int64_t each = 0; each < rows; each++) {
        s.running |= (uint32_t)(time < length_of(layer, row + each)) << each;
    }
    const bool is_second = pass == GRU_CANDIDATE_PASS;
    const int64_t first_gate = is_second ? CANDIDATE : 0;
    const int64_t end_gate = pass == GRU_GATES_PASS ? CANDIDATE : d->gates;
    multiply((is_second ? d->cell : d->hidden[step % 2]) + (row * width), width,
             panel_of(d, unit, first_gate), layer->units, sums + (first_gate * PANEL), rows,
             end_gate - first_gate, ahead);
    switch (pass) {
    case LSTM_PASS:
        finish_tile(s, LSTM_PASS);
        break;
    case PEEPHOLE_PASS:
        finish_tile(s, PEEPHOLE_PASS);
        break;
    case GRU_PASS:
        finish_tile(s, GRU_PASS);
        break;
    case GRU_GATES_PASS:
        finish_tile(s, GRU_GATES_PASS);
        break;
    case GRU_CANDIDATE_PASS:
        finish_tile(s, GRU_CANDIDATE_PASS);
        break;
    }
}

// Sequences from `row` up to `row_end`, and blocks of units likewise.
typedef struct {
    int64_t row;
    int64_t row_end;
    int64_t block;
    int64_t block_end;
} Part;

static void advance(const Direction *d, int64_t step, Pass pass, Part part) {
    const int64_t rows = part.row_end - part.row;
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    for (int64_t each = part.block; each < part.block_end; each++) {
        // Every other step goes backwards, so that it starts with the weights that are still
        // cached.
        const int64_t block = step % 2 ? part.block + part.block_end - 1 - each : each;
        const int64_t next = step % 2 ? block - 1 : block + 1;
        const bool has_next = next >= 0 && next * PANEL < d->width;
        for (int64_t tile = 0, row = part.row; tile < tiles; tile++) {
            const int64_t height = tiles == 1 ? rows : (part.row_end - row) / (tiles - tile);
            // Each tile prefetches a panel of the block that comes next.
            const float *const ahead =
                has_next && tile < d->gates ? panel_of(d, next * PANEL, tile) : NULL;
            advance_tile(d, step, pass, block * PANEL, row, height, ahead);
            row += height;
        }
    }
}

// The steps from `step` up to `step_end` of some directions, cut into tasks.
typedef struct {
    const Direction *directions;
    int64_t step;
    int64_t step_end;
    Pass pass;
    Pass last_pass;
    int64_t row_parts;
    int64_t block_parts;
} Work;

static Error advance_part(const void *shared, int64_t number) {
    const Work *const work = shared;
    const int64_t parts = work->row_parts * work->block_parts;
    const Direction *const d = &work->directions[number / parts];
    const int64_t row_part = number % work->row_parts;
    const int64_t block_part = number % parts / work->row_parts;
    const Part part = {part_start(d->layer->batch, work->row_parts, row_part),
                       part_start(d->layer->batch, work->row_parts, row_part + 1),
                       part_start(d->width / PANEL, work->block_parts, block_part),
                       part_start(d->width / PANEL, work->block_parts, block_part + 1)};
    for (int64_t step = work->step; step < work->step_end; step++) {
        advance(d, step, work->pass, part);
        if (work->last_pass != work->pass) {
            advance(d, step, work->last_pass, part);
        }
    }
    return NULL;
}

static int64_t state_weights(const Direction *d) { return d->gates * d->width * d->layer->units; }

// Each task takes a tile of sequences through all the steps of `work`.
static Error share_sequences(Call *call, Work work, int64_t directions) {
    const int64_t batch = work.directions->layer->batch;
    work.row_parts = divide_upwards(batch, TILE_ROWS);
    work.block_parts = 1;
    const int64_t tasks = directions * work.row_parts;
    const int64_t rows = (work.step_end - work.step) * (batch + LOAD_ROWS);
    if (rows >= PARALLEL_WORK / state_weights(work.directions)) {
        return run_tasks(call, advance_part, &work, tasks);
    }
    for (int64_t number = 0; number < tasks; number++) {
        TRY(advance_part(&work, number));
    }
    return NULL;
}

// Each task takes some blocks of one direction's units through one pass of one step.
static Error share_units(Call *call, Work work) {
    const Direction *const d = work.directions;
    Work one = {.directions = d, .row_parts = divide_upwards(d->layer->batch, TASK_ROWS)};
    const int64_t rows = (d->layer->batch / one.row_parts) + LOAD_ROWS;
    const double cycles = (double)(state_weights(d) * rows) * MULTIPLY_CYCLES;
    // Few rows wait for their weights. With one task for each thread, a thread is likely to get the
    // same ones at each step, and to have them in its cache.
    const int64_t parts =
        one.row_parts == 1
            ? thread_count(call)
            : 1 + (int64_t)(cycles / (double)task_cycles(call, cycles * (double)one.row_parts));
    one.block_parts = smaller(d->width / PANEL, parts);
    for (one.step = work.step; one.step < work.step_end; one.step++) {
        one.step_end = one.step + 1;
        for (int pass = (int)work.pass; pass <= (int)work.last_pass; pass++) {
            one.pass = one.last_pass = (Pass)pass;
            TRY(run_tasks(call, advance_part, &one, one.row_parts * one.block_parts));
        }
    }
    return NULL;
}

// Runs `count` directions side by side, a window of steps at a time.
static Error run_directions(Call *call, Direction *directions, int64_t count, int64_t window) {
    const Recurrent *const layer = directions->layer;
    Work work = {.directions = directions, .pass = GRU_GATES_PASS, .last_pass = GRU_CANDIDATE_PASS};
    if (layer->is_lstm) {
        work.pass = work.last_pass = layer->has_peepholes ? PEEPHOLE_PASS : LSTM_PASS;
    } else if (layer->is_linear_before_reset) {
        work.pass = work.last_pass = GRU_PASS;
    }
    for (; work.step < directions->steps; work.step = work.step_end) {
        work.step_end = smaller(work.step + window, directions->steps);
        for (int64_t each = 0; each < count; each++) {
            TRY(project(call, &directions[each], work.step, work.step_end));
        }
        TRY(state_weights(directions) > CACHED_WEIGHTS ? share_units(call, work)
                                                       : share_sequences(call, work, count));
    }
    return NULL;
}

static void load_state(const Direction *d, float *state, const float *given) {
    const Recurrent *const layer = d->layer;
    __builtin_memset(state, 0, (size_t)(layer->batch * d->width) * sizeof(float));
    for (int64_t row = 0; given && row < layer->batch; row++) {
        const float *const from = given + (((d->number * layer->batch) + row) * layer->units);
        __builtin_memcpy(state + (row * d->width), from, (size_t)layer->units * sizeof(float));
    }
}

// As in ONNX Runtime, a sequence of no steps ends in zeros, and not in its initial state.
static void store_state(const Direction *d, const float *state, float *wanted) {
    const Recurrent *const layer = d->layer;
    const size_t bytes = (size_t)layer->units * sizeof(float);
    for (int64_t row = 0; wanted && row < layer->batch; row++) {
        float *const to = wanted + (((d->number * layer->batch) + row) * layer->units);
        if (length_of(layer, row)) {
            __builtin_memcpy(to, state + (row * d->width), bytes);
        } else {
            __builtin_memset(to, 0, bytes);
        }
    }
}

static Error find_longest(const Recurrent *layer, int64_t *longest) {
    *longest = layer->lengths ? 0 : layer->steps;
    for (int64_t row = 0; layer->lengths && row < layer->batch; row++) {
        const int64_t length = layer->lengths[row];
        if (length < 0 || length > layer->steps) {
            return "a recurrent layer's sequence_lens has a length that is negative or too great";
        }
        *longest = length > *longest ? length : *longest;
    }
    return NULL;
}

Error run_recurrent(Call *call, const Recurrent *layer) {
    const int64_t batch = layer->batch;
    const int64_t gates = layer->is_lstm ? MAX_GATES : MAX_GATES - 1;
    const int64_t width = whole_panels(layer->units);
    const int64_t count = layer->directions == 2 ? 2 : 1;
    int64_t steps = 0;
    TRY(find_longest(layer, &steps));
    if (batch == 0) {
        return NULL;
    }
    if (!is_shape(2, (const int64_t[]){batch, width * gates * WINDOW_ROWS})) {
        return OUT_OF_MEMORY;
    }
    const int64_t fitting = WINDOW_FLOATS / (gates * width);
    const int64_t most = divide_upwards(fitting > WINDOW_ROWS ? fitting : WINDOW_ROWS, batch);
    const int64_t window =
        steps <= most ? steps : divide_upwards(steps, divide_upwards(steps, most));
    const int64_t state = batch * width;
    const int64_t floats = (3 + (window * gates)) * state;
    float *const scratch = allocate_floats(count * floats);
    if (!scratch) {
        return OUT_OF_MEMORY;
    }
    Direction directions[2] = {0};
    for (int64_t number = 0; number < count; number++) {
        float *const own = scratch + (number * floats);
        Direction *const d = &directions[number];
        *d = (Direction){.layer = layer,
                         .number = number,
                         .is_reversed = layer->is_reversed || number == 1,
                         .gates = gates,
                         .width = width,
                         .steps = steps,
                         .hidden = {own, own + state},
                         .cell = own + (2 * state),
                         .projected = own + (3 * state)};
        load_state(d, d->hidden[0], layer->initial_hidden);
        load_state(d, d->cell, layer->initial_cell);
    }
    const int64_t together = state_weights(directions) > CACHED_WEIGHTS ? 1 : count;
    Error error = NULL;
    for (int64_t number = 0; number < count && !error; number += together) {
        error = run_directions(call, &directions[number], together, window);
    }
    for (int64_t number = 0; number < count && !error; number++) {
        const Direction *const d = &directions[number];
        store_state(d, d->hidden[steps % 2], layer->last_hidden);
        store_state(d, d->cell, layer->last_cell);
    }
    if (layer->y && steps < layer->steps) {
        const int64_t each = count * batch * layer->units;
        __builtin_memset(layer->y + (steps * each), 0,
                         (size_t)((layer->steps - steps) * each) * sizeof(float));
    }
    release_scratch(scratch);
    return error;
}
