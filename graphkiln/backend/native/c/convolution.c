// Chooses a convolution's method, and cuts it into tasks by the CPU's cache and the threads.
//
// With enough patches, a task prepares one and multiplies it with all of the weights. Otherwise
// all patches are prepared first, and a task multiplies one with a block of the weights.
#include <unistd.h>

#include "patches.h"

// Below this many multiplications, handing a task to another thread costs more than it gains.
#define TASK_WORK (1 << 17)
// Threads finish together only if each has several tasks.
#define TASKS_PER_THREAD 8
// With fewer rows than this, a matmul waits for its weights to arrive from memory.
#define STREAMING_ROWS 8
#define LEAST_PATCH_ROWS 18
#define MOST_BLOCK_COLUMNS 256
#define MOST_SLICE 128

static int64_t cache_floats;

__attribute__((constructor)) static void look_at_cpu(void) {
    const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    // Arm's C library does not know the size. No server's is smaller than this.
    cache_floats = (bytes > 0 ? bytes : 512 << 10) / (int64_t)sizeof(float);
}

// The size of equal parts of `count`, in whole `unit`s, that are at most about `most`.
static int64_t even_part(int64_t count, int64_t most, int64_t unit) {
    const int64_t units = divide_upwards(count, unit);
    return divide_upwards(units, divide_upwards(units, larger(most / unit, 1))) * unit;
}

static Sweep sweep_of(const Axis *axis, bool is_transposed) {
    if (!is_transposed) {
        return (Sweep){
            axis->size, axis->results, axis->taps, axis->stride, axis->dilation, axis->before,
            1,          axis->taps,    0,          axis->results};
    }
    const int64_t taps = divide_upwards(axis->taps, axis->stride);
    const int64_t crop = axis->before % axis->stride;
    return (Sweep){.size = axis->size,
                   .places = divide_upwards(axis->results + crop, axis->stride),
                   .taps = taps,
                   .stride = 1,
                   .dilation = 1,
                   .before = taps - 1 - (axis->before / axis->stride),
                   .spread = axis->stride,
                   .kernel = axis->taps,
                   .crop = crop,
                   .results = axis->results};
}

static bool is_identity(const Sweep *sweep) {
    return sweep->taps * sweep->stride * sweep->spread == 1 && sweep->before == 0 &&
           sweep->size == sweep->results;
}

// The matmuls of a method: how many places make a row, and the weights that each row meets.
typedef struct {
    int64_t unit_rows;
    int64_t unit_width;
    int64_t places_in_row;
    int64_t depth;
} Shape;

static Shape shape_of(const Job *job, const Method *method) {
    const Convolution *const given = job->given;
    const int64_t taps = job->down.kernel * job->across.kernel;
    if (method != &WINOGRAD) {
        const int64_t channels = given->channels / given->groups;
        return (Shape){1, 1, 1,
                       method == &FILTER      ? taps
                       : method == &SEPARABLE ? channels
                                              : taps * channels};
    }
    const int64_t groups =
        tap_groups(&job->down, given->down) * tap_groups(&job->across, given->across);
    return (Shape){given->down.outputs * (given->down.points > 1 ? job->down.dilation : 1),
                   given->across.outputs * (given->across.points > 1 ? job->across.dilation : 1),
                   given->down.outputs * given->across.outputs,
                   given->down.points * given->across.points * groups * given->channels};
}

// On a small image, tiles hang over its edges, and the larger weights take longer to arrive.
static bool gains_by_winograd(const Job *job) {
    const int64_t tiles = tiles_of(&job->down, job->given->down, job->down.places) *
                          tiles_of(&job->across, job->given->across, job->across.places);
    const int64_t places = job->down.places * job->across.places;
    return (double)larger(tiles, STREAMING_ROWS) * (double)shape_of(job, &WINOGRAD).depth * 1.2 <
           (double)larger(places, STREAMING_ROWS) * (double)shape_of(job, &DIRECT).depth;
}

typedef struct {
    Job job;
    int64_t rows;
    int64_t width;
    int64_t patches_down;
    int64_t patches_across;
    int64_t room;
    // Into how many tasks a patch is cut: its preparation by channels, and the rest by columns.
    int64_t slices;
    int64_t blocks;
    // Whether all windows can be read where the input is stored.
    bool is_in_place;
    float *prepared;
} Work;

// Patches of about `places` places: whole rows if several fit, as those are contiguous.
static void cut_patches(Work *work, Shape shape, int64_t places) {
    const Sweep *const down = &work->job.down;
    const Sweep *const across = &work->job.across;
    // What neighbouring patches both read should be a small part of each.
    const int64_t halo = (down->taps - 1) * down->dilation / down->stride;
    const int64_t square = (int64_t)__builtin_sqrt((double)places);
    const int64_t low = larger(shape.unit_rows, larger(halo, smaller(4 * halo, square)));
    const int64_t width = larger(places / smaller(low, down->places),
                                 (across->taps - 1) * across->dilation / across->stride);
    const int64_t whole_tile =
        shape.unit_width *
        (shape.unit_width < shape.places_in_row * 2 && down->places == 1 ? TILE_ROWS : 1);
    work->width = smaller(even_part(across->places, width, whole_tile), across->places);
    work->rows = smaller(
        even_part(down->places, larger(places / work->width, halo), shape.unit_rows), down->places);
    work->patches_down = divide_upwards(down->places, work->rows);
    work->patches_across = divide_upwards(across->places, work->width);
    work->room = whole_panels(work->job.method->room(&work->job, work->rows, work->width));
}

static Patch patch_at(const Work *work, int64_t number) {
    const int64_t band = number / work->patches_across;
    const int64_t top = band % work->patches_down * work->rows;
    const int64_t left = number % work->patches_across * work->width;
    return (Patch){work->job.images.first + (band / work->patches_down), top, left,
                   smaller(work->rows, work->job.down.places - top),
                   smaller(work->width, work->job.across.places - left)};
}

static Range part_at(int64_t number, int64_t size, int64_t count) {
    return (Range){number * size, smaller((number + 1) * size, count)};
}

static Error do_patch(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Job *const job = &work->job;
    const Patch patch = patch_at(work, number);
    const Patch following = patch_at(work, number + 1);
    Lookahead next =
        following.image < job->images.end ? lookahead_of(job, following) : (Lookahead){0};
    Scratch scratch;
    float *const prepared = take_floats(&scratch, work->is_in_place ? 0 : work->room);
    Error error = prepared ? NULL : OUT_OF_MEMORY;
    error = error ? error
                  : job->method->prepare(job, patch, (Range){0, job->given->channels}, prepared);
    error =
        error ? error
              : job->method->multiply(job, patch, (Range){0, job->given->columns}, prepared, &next);
    release_scratch(scratch.large);
    return error;
}

static Error prepare_slice(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Job *const job = &work->job;
    const int64_t patch = number / work->slices;
    const int64_t size = work->slices == 1 ? job->given->channels : job->slice;
    return job->method->prepare(job, patch_at(work, patch),
                                part_at(number % work->slices, size, job->given->channels),
                                work->prepared + (patch * work->room));
}

static Error multiply_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Job *const job = &work->job;
    const int64_t patch = number / work->blocks;
    const Range columns = part_at(number % work->blocks, job->block_columns, job->given->columns);
    return job->method->multiply(job, patch_at(work, patch), columns,
                                 work->prepared ? work->prepared + (patch * work->room) : NULL,
                                 &(Lookahead){0});
}

static Error run_all(Call *call, Task task, const Work *work, int64_t count, bool is_shared) {
    if (is_shared) {
        return run_tasks(call, task, work, count);
    }
    for (int64_t number = 0; number < count; number++) {
        TRY(task(work, number));
    }
    return NULL;
}

static Error run_method(Call *call, Job job, const Method *method) {
    const Convolution *const given = job.given;
    const Shape shape = shape_of(&job, method);
    const int64_t budget = cache_floats * given->cache_share / 100;
    const int64_t weights = shape.depth * given->columns;
    const int64_t images = job.images.end - job.images.first;
    const int64_t all_places = images * job.down.places * job.across.places;
    const double multiplications =
        (double)all_places / (double)shape.places_in_row * (double)weights;
    const int64_t threads = thread_count(call);
    const int64_t most_tasks = threads > 1 ? TASKS_PER_THREAD * threads : 1;
    const int64_t tasks =
        (int64_t)__builtin_fmin((double)most_tasks, 1 + (multiplications / TASK_WORK));

    job.method = method;
    job.slice = even_part(given->channels, MOST_SLICE, PANEL);
    Work work = {.job = job};
    // A first cut shows how much room a place takes, with its share of the halo.
    cut_patches(&work, shape, 256);
    const int64_t fitting = budget * work.rows * work.width / work.room;
    const int64_t least = LEAST_PATCH_ROWS * shape.places_in_row;
    // Weights that leave the cache should meet as many places as possible.
    const int64_t shared_out = weights > budget ? fitting : larger(all_places / tasks, 2 * least);
    cut_patches(&work, shape, larger(smaller(fitting, shared_out), least));
    const int64_t patches = images * work.patches_down * work.patches_across;

    // A block has whole groups, and starts at a whole panel.
    int64_t unit =
        given->groups > 1 ? given->columns / given->groups : (int64_t)TILE_PANELS * PANEL;
    unit *= PANEL / smaller(unit & -unit, PANEL);
    const int64_t padded = divide_upwards(given->columns, unit) * unit;
    int64_t block = smaller(budget / 2 / shape.depth, MOST_BLOCK_COLUMNS);
    block = smaller(block, padded / divide_upwards(tasks, patches));
    block = given->is_narrow ? given->columns : even_part(given->columns, block, unit);
    work.job.block_columns = method == &WINOGRAD ? WINOGRAD_COLUMNS
                             : method == &FILTER ? job.slice
                                                 : block;
    work.blocks = divide_upwards(given->columns, work.job.block_columns);
    if (method == &FILTER) {
        return run_all(call, multiply_block, &work, patches * work.blocks, tasks > 1);
    }
    const Patch whole = {0, 0, 0, job.down.places, job.across.places};
    work.is_in_place = method == &DIRECT && find_stored(&job, covered(&job, whole), &(Band){0});
    if (patches >= tasks || work.blocks == 1) {
        return run_all(call, do_patch, &work, patches, tasks > 1);
    }
    if (work.is_in_place) {
        return run_tasks(call, multiply_block, &work, patches * work.blocks);
    }
    work.slices =
        method == &DIRECT || method == &PLANAR ? 1 : divide_upwards(given->channels, job.slice);
    work.prepared = allocate_floats(patches * work.room);
    Error error = work.prepared ? NULL : OUT_OF_MEMORY;
    error = error ? error : run_tasks(call, prepare_slice, &work, patches * work.slices);
    error = error ? error : run_tasks(call, multiply_block, &work, patches * work.blocks);
    release_scratch(work.prepared);
    return error;
}

// Only an image with an outlier of its own is done directly, so none depends on its batch.
static Error try_winograd(Call *call, Job job) {
    const Range images = job.images;
    const Error error = run_method(call, job, &WINOGRAD);
    for (int64_t image = images.first; image < images.end && error == OUTLIER; image++) {
        job.images = (Range){image, image + 1};
        const Error own = images.end > 1 ? run_method(call, job, &WINOGRAD) : OUTLIER;
        TRY(own == OUTLIER ? run_method(call, job, &DIRECT) : own);
    }
    return error == OUTLIER ? NULL : error;
}

Error run_convolution(Call *call, const Convolution *given) {
    if (given->images == 0 || given->channels == 0 || given->height.results == 0 ||
        given->width.results == 0) {
        return NULL;
    }
    Job job = {.given = given,
               .images = {0, given->images},
               .down = sweep_of(&given->height, given->is_transposed),
               .across = sweep_of(&given->width, given->is_transposed)};
    if (is_identity(&job.down) && is_identity(&job.across) && !given->is_by_rows) {
        job.across.size = job.across.places = job.across.results = job.down.size * job.across.size;
        job.down.size = job.down.places = job.down.results = 1;
    }
    job.skips_epilogue = given->output && !given->is_transposed && !given->is_narrow &&
                         given->columns / given->groups % LANES == 0;
    if (given->filter.combination != NO_FILTER) {
        return run_method(call, job, given->weights ? &SEPARABLE : &FILTER);
    }
    if (given->is_planar) {
        return run_method(call, job, &PLANAR);
    }
    // In reduced precision the methods differ too much to let the size of the padding choose.
    const bool is_wanted =
        given->transformed_reduction || (given->transformed && gains_by_winograd(&job));
    return is_wanted ? try_winograd(call, job) : run_method(call, job, &DIRECT);
}
