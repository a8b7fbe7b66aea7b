// The functions of one Method. This file is included once for each, after these are defined:
//   METHOD                 its name
//   TARGET                 the attribute for instructions that the rest of the library lacks
//   WIDTH                  the 32-bit lanes of a vector
//   PANELS                 how many panels fit into registers
//   PARTS                  the 32-bit words that the left operand has for each quad
//   RIGHT(quads, part)     what that word is multiplied with
//   STEP(sums, right, left)  adds the products to `sums`
//   TOTAL(sums)            what they come to, as 32-bit integers

#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)
#define OWN(name) JOIN(METHOD, _##name)
#define VECTORS (PANELS * PANEL / WIDTH)

typedef int32_t OWN(Vector) __attribute__((ext_vector_type(WIDTH), may_alias, aligned(4)));
typedef int32_t OWN(Word) __attribute__((may_alias));

// Checks of each unrolled address for overflow would take ten times as long to compile.
__attribute__((no_sanitize("undefined"))) TARGET INLINE void
OWN(multiply_panels)(const IntegerTile *tile, int64_t first_panel, int rows) {
    const int64_t stride = tile->left_stride;
    const int64_t panel_stride = tile->quads * PANEL_QUAD_BYTES;
    const uint8_t *left[2] = {tile->left, tile->left + (rows > 3 ? 3 * stride : 0)};
    const uint8_t *right[2] = {tile->right + (first_panel * panel_stride),
                               tile->right + (PANELS > 2 ? 2 * panel_stride : 0)};
    const int32_t *starts = tile->starts;
    int32_t *const result = tile->sums + (first_panel * PANEL);
    const uintptr_t ahead_step = tile->ahead_step;
    uintptr_t ahead =
        tile->ahead + (ahead_step * (uintptr_t)(first_panel * PANEL * tile->quads / STRIP_COLUMNS));
    for (int64_t rest = tile->quads - tile->spare_quads; rest > 0;
         rest -= tile->run_quads, starts += BAND_ROWS) {
        OWN(Vector) sums[BAND_ROWS][VECTORS];
#pragma unroll
        for (int row = 0; row < rows; row++) {
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                sums[row][v] = starts[row];
            }
        }
        int64_t quads = smaller(rest, tile->run_quads);
        do {
#pragma unroll
            for (int64_t word = 0; word < UNROLLED_QUADS * PARTS; word++) {
                OWN(Vector) weights[VECTORS];
#pragma unroll
                for (int64_t v = 0; v < VECTORS; v++) {
                    const int64_t panel = v * WIDTH / PANEL;
                    const uint8_t *const quad = right[panel / 2] + (panel % 2 * panel_stride) +
                                                (word / PARTS * PANEL_QUAD_BYTES);
                    weights[v] =
                        RIGHT(((const OWN(Vector) *)quad)[v % (PANEL / WIDTH)], word % PARTS);
                }
                // The passes over a strip share its prefetching.
                if (word % (STRIP_COLUMNS / PANEL / PANELS * PARTS) == 0) {
                    __builtin_prefetch((const void *)ahead, 0, 2);
                    ahead += ahead_step;
                    PIN_POINTER(ahead);
                }
#pragma unroll
                for (int64_t row = 0; row < rows; row++) {
                    const OWN(Vector) a =
                        ((const OWN(Word) *)(left[row / 3] + (row % 3 * stride)))[word];
#pragma unroll
                    for (int v = 0; v < VECTORS; v++) {
                        STEP(sums[row][v], weights[v], a);
                    }
                }
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if (half * 3 < rows) {
                    left[half] += (int64_t)UNROLLED_QUADS * PARTS * QUAD;
                    PIN_POINTER(left[half]);
                }
                if (half * 2 < PANELS) {
                    right[half] += (int64_t)UNROLLED_QUADS * PANEL_QUAD_BYTES;
                    PIN_POINTER(right[half]);
                }
            }
            quads -= UNROLLED_QUADS;
        } while (quads > 0);
#pragma unroll
        for (int64_t row = 0; row < rows; row++) {
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                ((OWN(Vector) *)(result + (row * STRIP_COLUMNS)))[v] += TOTAL(sums[row][v]);
            }
        }
    }
}

#define OF_HEIGHT(rows)                                                                            \
    TARGET static void OWN(rows)(const IntegerTile *tile) {                                        \
        for (int64_t panel = 0; panel * PANEL < tile->columns; panel += PANELS) {                  \
            OWN(multiply_panels)(tile, panel, rows);                                               \
        }                                                                                          \
    }

OF_HEIGHT(1)
OF_HEIGHT(2)
OF_HEIGHT(3)
OF_HEIGHT(4)
OF_HEIGHT(5)
OF_HEIGHT(6)

// NOLINTNEXTLINE(misc-definitions-in-headers, misc-use-internal-linkage): one name for each method.
const IntegerTileFunction METHOD[] = {OWN(1), OWN(2), OWN(3), OWN(4), OWN(5), OWN(6)};

#undef METHOD
#undef STEP
