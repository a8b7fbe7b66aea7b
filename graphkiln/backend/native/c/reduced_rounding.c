// Rounds floats to words. A part that holds a NaN or an infinity gets a scale that is not finite.
#include "reduced_words.h"

// One less than there are, since both ends of a range are rounded.
#define BYTE_STEPS 254.0F

// The scale at which `count` numbers fit int16, and their vector is no longer than it may be.
INLINE f32v int16_scale(f32v peak, f32v squares, int64_t count) {
    const boolv has_squares = (peak > 1e-15F) & (peak < 1e15F);
    const f32v length = choose(has_squares, __builtin_elementwise_sqrt(squares) / LONGEST_VECTOR,
                               peak * (__builtin_sqrtf((float)count) / LONGEST_VECTOR));
    return above(LEAST_SCALE, above(peak * (1.0F / (INT16_MAX - 1)), length));
}

// The upper halves of these words are the nearest bfloat16. What is finite stays so.
INLINE u32v nearest_bfloat(f32v x) {
    const u32v bits = BITS(u32v, x);
    const i32v size = magnitude_bits(x);
    const u32v kept = BITS(u32v, choose(size > 0x7f800000, (i32v)0x7fc00000, BITS(i32v, bits)));
    return BITS(u32v, choose(size < 0x7f7f8000, BITS(i32v, bits + 0x8000), BITS(i32v, kept)));
}

// One part of up to LANES rows.
typedef struct {
    const float *from;
    int64_t from_stride;
    float *to;
    int64_t to_stride;
    int64_t rows;
    int64_t channels;
    const float *factors;
} Piece;

INLINE f32v element(const Piece *piece, int64_t row, int64_t at, lanes active, bool is_scaled) {
    const f32v x = load_part(piece->from + (row * piece->from_stride) + at, active);
    return is_scaled ? x * load_all(piece->factors + at) : x;
}

// What decides a scale: for int16 the peak and the sum of squares, and for int8 both ends.
typedef struct {
    i32v high;
    u32v low;
    f32v squares;
} Extent;

INLINE void widen(Extent *extent, f32v x, Scheme scheme) {
    if (scheme == INT16) {
        extent->high = GREATER(extent->high, magnitude_bits(x));
        extent->squares = multiply_add(x, x, extent->squares);
    } else {
        extent->high = GREATER(extent->high, BITS(i32v, x));
        extent->low = GREATER(extent->low, BITS(u32v, x));
    }
}

// The scale and the zero point of each row. Zero is always among the numbers that are exact.
INLINE void find_scales(const Piece *piece, int64_t part, Scheme scheme, bool is_scaled,
                        f32v *scales, f32v *zeros) {
    i32v highs[LANES];
    u32v lows[LANES];
    f32v squares[LANES];
    for (int64_t row = 0; row < LANES; row++) {
        Extent extent = {0, 1U << 31, 0};
        const int64_t channels = row < piece->rows ? piece->channels : 0;
        int64_t at = 0;
#pragma unroll 2
        for (; at + LANES <= channels; at += LANES) {
            widen(&extent, element(piece, row, at, ALL_LANES, is_scaled), scheme);
        }
        if (at < channels) {
            widen(&extent, element(piece, row, at, first_lanes(channels - at), is_scaled), scheme);
        }
        highs[row] = extent.high;
        lows[row] = extent.low;
        squares[row] = extent.squares;
    }
    COMBINE_EACH(highs, GREATER)
    const f32v high = BITS(f32v, highs[0]);
    if (scheme == INT16) {
        COMBINE_EACH(squares, PLUS)
        *scales = int16_scale(high, squares[0], part);
        return;
    }
    COMBINE_EACH(lows, GREATER)
    const f32v low = BITS(f32v, lows[0]);
    *scales = above(LEAST_SCALE, (high * (1 / BYTE_STEPS)) - (low * (1 / BYTE_STEPS)));
    *zeros = (((-low / *scales) + ROUNDER) - ROUNDER) + LEAST_BYTE;
}

// Stores the words of the first `count` lanes.
INLINE void put_words(char *to, f32v x, f32v inverse, f32v rounder, int64_t count, Scheme scheme) {
    const u32v whole = scheme == BFLOAT16 ? nearest_bfloat(x) >> 16
                                          : BITS(u32v, multiply_add(x, inverse, rounder));
    if (scheme == INT8) {
        const u8v bytes = CONVERT(u8v, whole);
        __builtin_memcpy(to, &bytes, (size_t)count);
    } else {
        const u16v halves = CONVERT(u16v, whole);
        __builtin_memcpy(to, &halves, (size_t)count * 2);
    }
}

INLINE void round_piece(const Piece piece, int64_t part, Scheme scheme, bool is_scaled) {
    f32v scales = 1;
    f32v zeros = 0;
    if (scheme != BFLOAT16) {
        find_scales(&piece, part, scheme, is_scaled, &scales, &zeros);
    }
    float each[4][LANES];
    store_all(each[0], scales);
    store_all(each[1], -zeros);
    store_all(each[2], 1.0F / scales);
    store_all(each[3], zeros + ROUNDER);
    const int64_t size = (int64_t)sizeof(float) / channels_in_word(scheme);
    const int64_t padded = divide_upwards(piece.channels, CHANNEL_STEP) * CHANNEL_STEP;
    const int64_t step = smaller(LANES, CHANNEL_STEP);
    for (int64_t row = 0; row < piece.rows; row++) {
        float *const head = piece.to + (row * piece.to_stride);
        char *const to = (char *)(head + HEAD_WORDS);
        const f32v inverse = each[2][row];
        const f32v rounder = each[3][row];
        head[0] = each[0][row];
        head[1] = each[1][row];
        int64_t at = 0;
#pragma unroll 2
        for (; at + LANES <= piece.channels; at += LANES) {
            put_words(to + (at * size), element(&piece, row, at, ALL_LANES, is_scaled), inverse,
                      rounder, LANES, scheme);
        }
        for (; at < padded; at += LANES) {
            const f32v x = element(&piece, row, at, lanes_below(piece.channels - at), is_scaled);
            if (at + LANES <= padded) {
                put_words(to + (at * size), x, inverse, rounder, LANES, scheme);
            } else {
                put_words(to + (at * size), x, inverse, rounder, step, scheme);
            }
        }
    }
}

INLINE void round_rows_in(const Reduction *reduction, Rows rows, Scheme scheme, bool is_scaled) {
    for (int64_t row = 0; row < rows.count; row += LANES) {
        float *to = rows.to + (row * reduction->words);
        for (int64_t at = 0; at < reduction->channels; at += reduction->part) {
            const Piece piece = {rows.from + (row * rows.from_stride) + at,
                                 rows.from_stride,
                                 to,
                                 reduction->words,
                                 smaller(LANES, rows.count - row),
                                 smaller(reduction->part, reduction->channels - at),
                                 is_scaled ? reduction->factors + at : NULL};
            round_piece(piece, reduction->part, scheme, is_scaled);
            to += at + reduction->part < reduction->channels ? reduction->part_words : 0;
        }
    }
}

void round_rows(const Reduction *reduction, Rows rows) {
    const bool is_scaled = reduction->factors;
    if (reduction->scheme == BFLOAT16) {
        round_rows_in(reduction, rows, BFLOAT16, false);
    } else if (reduction->scheme == INT16) {
        is_scaled ? round_rows_in(reduction, rows, INT16, true)
                  : round_rows_in(reduction, rows, INT16, false);
    } else {
        is_scaled ? round_rows_in(reduction, rows, INT8, true)
                  : round_rows_in(reduction, rows, INT8, false);
    }
}

// The scales of a vector of columns, in `count` rows of a panel.
INLINE f32v column_scales(const Reduction *reduction, const float *from, int64_t count,
                          bool is_normal, Scheme scheme) {
    if (scheme == BFLOAT16) {
        return 1;
    }
    Extent extent = {0};
    if (is_normal) {
        extent = (Extent){BITS(int32_t, 1.0F), 0, (float)reduction->part};
    }
#pragma unroll 4
    for (int64_t k = 0; k < (is_normal ? 0 : count); k++) {
        widen(&extent, load_all(from + (k * PANEL)), INT16);
    }
    const f32v peak = BITS(f32v, extent.high);
    return scheme == INT16 ? int16_scale(peak, extent.squares, reduction->part)
                           : above(LEAST_SCALE, peak / (float)reduction->largest);
}

// The word of `count` rows from `from` on. `sums` gets the integers in it.
INLINE f32v column_word(const float *from, int64_t count, f32v inverse, i32v *sums, Scheme scheme) {
    const int bits = 32 / (int)channels_in_word(scheme);
    u32v word = 0;
#pragma unroll
    for (int64_t i = 0; i < channels_in_word(scheme); i++) {
        const f32v x = i < count ? load_all(from + (i * PANEL)) : 0;
        const i32v whole = BITS(i32v, multiply_add(x, inverse, ROUNDER)) - BITS(int32_t, ROUNDER);
        const u32v own = scheme == BFLOAT16 ? nearest_bfloat(x) >> 16 : BITS(u32v, whole);
        word |= (own & ((1U << bits) - 1)) << (i * bits);
        *sums += scheme == INT8 ? whole : 0;
    }
    return BITS(f32v, word);
}

INLINE void round_panel_in(const Reduction *reduction, const float *panel, bool is_normal,
                           float *to, Scheme scheme) {
    const int64_t step = channels_in_word(scheme);
    for (int64_t at = 0; at < reduction->channels; at += reduction->part) {
        const int64_t count = smaller(reduction->part, reduction->channels - at);
        const int64_t padded = divide_upwards(count, CHANNEL_STEP) * CHANNEL_STEP;
        for (int64_t column = 0; column < PANEL; column += LANES) {
            const float *const from = panel + (at * PANEL) + column;
            const f32v scales = column_scales(reduction, from, count, is_normal, scheme);
            const f32v inverse = 1.0F / scales;
            float *word = to + ((int64_t)HEAD_WORDS * PANEL) + column;
            i32v sums = 0;
            int64_t k = 0;
            for (; k + step <= count; k += step, word += PANEL) {
                store_all(word, column_word(from + (k * PANEL), step, inverse, &sums, scheme));
            }
            for (; k < padded; k += step, word += PANEL) {
                const float *const rest = from + (smaller(k, count) * PANEL);
                store_all(word, column_word(rest, count - k, inverse, &sums, scheme));
            }
            store_all(to + column, scales);
            store_all(to + PANEL + column, CONVERT(f32v, sums));
        }
        to += (HEAD_WORDS + (padded / step)) * PANEL;
    }
}

void round_panel(const Reduction *reduction, const float *panel, bool is_normal, float *to) {
    if (reduction->scheme == BFLOAT16) {
        round_panel_in(reduction, panel, is_normal, to, BFLOAT16);
    } else if (reduction->scheme == INT16) {
        round_panel_in(reduction, panel, is_normal, to, INT16);
    } else {
        round_panel_in(reduction, panel, is_normal, to, INT8);
    }
}
