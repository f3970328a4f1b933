/* Copying a part's rows out of the columns.
 *
 * It goes through the part in stretches. For each output in turn it copies this stretch's rows, and
 * meanwhile asks memory for those a `reach` further on, in a loop that has no choice left to make.
 */
#include "part.h"

/* Beyond so many bytes of a slice, the hardware asks for the rest by itself. */
#define ASKED_BYTES 8192
#define LINE 64

/* Its last byte by itself, since whether that is on another line cannot be foreseen. */
static inline void ask_for(const char *from, size_t size) {
    for (size_t at = 0; at < size; at += LINE) PREFETCH(from + at);
    PREFETCH(from + size - 1);
}

static inline size_t asked_of(size_t stride) { return stride < ASKED_BYTES ? stride : ASKED_BYTES; }

/* Says for each position whether an output's bytes are simply a copy of as many in one block. */
static inline const int32_t *are_plain(const Part *part, const Output *o) {
    return o->width == 1 ? part->rows[o->window] : part->is_whole;
}

static inline int are_all_plain(const Part *part, const Output *o) {
    return o->frames == 1 &&
           (o->width == 1 ? part->have_steps && o->window != NEXT_STEP : part->are_whole);
}

/* Asks for one position's rows and frames, through however many extents. */
static void ask_for_slice(const Batch *batch, const Part *part, const Output *o, int64_t i) {
    const int64_t skip = skip_of(part, o, i), lead = least(o->frames - 1, part->number[i] + skip);
    int64_t row = part->row[i] + skip - lead;
    size_t left = (size_t)least((int64_t)o->size * (lead + part->rows[o->window][i]), ASKED_BYTES);
    const Columns *columns = batch->columns;
    for (const Extent *e = extent_near(columns, part->extent[i], row); e; e = extent_after(e)) {
        const size_t held = (size_t)(e->first + e->rows - row) * o->size;
        ask_for(address(row_in(columns, e, row), o->column, o->size), held < left ? held : left);
        if (held >= left) break;
        left -= held;
        row = e->first + e->rows;
    }
}

static inline const Row *rows_of(const Part *part, const Output *o) {
    return o->window >= AFTER ? part->after : part->first;
}

/* Asks for what an output will read of the positions from i up to `stop`: all, or the unusual. */
static inline void ask_for_rows(const Batch *batch, const Part *part, const Output *o, int64_t i,
                                int64_t stop, int is_all) {
    const int32_t *is_plain = are_plain(part, o);
    const Row *from = rows_of(part, o);
    const size_t size = o->size, asked = asked_of(o->stride);
    const int64_t column = o->column, is_stack = o->frames > 1;
    if (are_all_plain(part, o)) {
        if (!is_all) return;
        if (asked <= 8) for (; i < stop; i++) PREFETCH(address(from[i], column, size));
        if (asked <= LINE) for (; i < stop; i++) {
            PREFETCH(address(from[i], column, size));
            PREFETCH(address(from[i], column, size) + asked - 1);
        }
        for (; i < stop; i++) ask_for(address(from[i], column, size), asked);
    }
    for (; i < stop; i++)
        if (!is_plain[i] || is_stack) {
            if (part->rows[o->window][i]) ask_for_slice(batch, part, o, i);
        } else if (is_all) {
            ask_for(address(from[i], column, size), asked);
        }
}

void ask_for_columns(const Batch *batch, const Part *part) {
    for (const Output *o = batch->plan->outputs, *end = o + batch->plan->n_read; o < end; o++)
        ask_for_rows(batch, part, o, 0, least(part->n, batch->reach), 1);
}

/* Copies one position's rows through however many extents, and returns the end of their padding. */
static char *copy_slice(Batch *batch, const Part *part, const Output *o, int64_t i, char *out) {
    int64_t row = part->row[i], left = part->rows[o->window][i];
    char *to = out, *const end = out + (size_t)width_of(part, o, i) * o->size;
    for (const Extent *e = left ? part->extent[i] : NULL; e; e = extent_after(e)) {
        const int64_t here = least(e->first + e->rows - row, left);
        const size_t bytes = (size_t)here * o->size;
        memcpy(to, address(row_in(batch->columns, e, row), o->column, o->size), bytes);
        to += bytes;
        row += here;
        if (!(left -= here)) break;
    }
    if (left) batch->has_failed = 1;
    if (to < end) memset(to, 0, (size_t)(end - to));
    return end;
}

/* Some of a part's positions. With each, it asks for the one so far `ahead`, unless that is 0. */
typedef struct { int64_t start, stop, ahead; } Stretch;

/* Copies from `unit` to twice so many bytes for each position, in two moves. If the unit is a line
 * it copies any number, and asks for one line with each, so that memory is never left idle. */
static ALWAYS_INLINE void copy_each(Batch *batch, const Part *part, const Output *o, Stretch s,
                                    size_t size, size_t stride, size_t unit) {
    const int32_t *is_plain = are_plain(part, o);
    const Row *from = rows_of(part, o);
    char *out = out_of(batch, part, o, s.start);
    for (int64_t i = s.start, column = o->column; i < s.stop; i++) {
        int64_t stop = are_all_plain(part, o) ? s.stop : i;
        while (stop < s.stop && is_plain[stop]) stop++;
        for (; i < stop; i++, out += stride) { /* With no call, so all in registers. */
            const char *rows = address(from[i], column, size);
            const char *later = address(from[i + s.ahead], column, size);
            size_t at = 0;
            do {
                if (s.ahead) PREFETCH(later + at);
                memcpy(out + at, rows + at, unit);
            } while (unit == LINE && (at += LINE) + LINE < stride);
            if (s.ahead && unit == LINE) PREFETCH(later + stride - LINE);
            if (s.ahead && stride > 8) PREFETCH(later + stride - 1);
            if (stride != unit) memcpy(out + stride - unit, rows + stride - unit, unit);
        }
        if (i == s.stop) break;
        if (s.ahead && batch->columns->n_blocks)
            ask_for(address(from[i + s.ahead], column, size), asked_of(stride));
        out = copy_slice(batch, part, o, i, out);
    }
}

static ALWAYS_INLINE void copy_rows(Batch *batch, const Part *part, const Output *o, Stretch s) {
    const size_t size = o->size, stride = o->stride;
    if (stride == 4 && size == 4) copy_each(batch, part, o, s, 4, 4, 4);
    else if (stride == 8 && size == 8) copy_each(batch, part, o, s, 8, 8, 8);
    else if (stride > 4 * LINE && !s.ahead) copy_each(batch, part, o, s, size, stride, stride);
    else if (stride > LINE) copy_each(batch, part, o, s, size, stride, LINE);
    else if (stride > 32) copy_each(batch, part, o, s, size, stride, 32);
    else if (stride > 16) copy_each(batch, part, o, s, size, stride, 16);
    else if (stride > 8) copy_each(batch, part, o, s, size, stride, 8);
    else if (stride >= 4) copy_each(batch, part, o, s, size, stride, 4);
    else if (stride > 1) copy_each(batch, part, o, s, size, stride, 2);
    else copy_each(batch, part, o, s, 1, 1, 1);
}

/* Written apart so that the compiler turns it into vector shuffles: it is Atari's case. */
static void interleave_four(const char *restrict a, const char *restrict b, const char *restrict c,
                            const char *restrict d, size_t size, char *restrict out) {
    for (size_t i = 0; i < size; i++) {
        out[4 * i] = a[i];
        out[4 * i + 1] = b[i];
        out[4 * i + 2] = c[i];
        out[4 * i + 3] = d[i];
    }
}

static inline void scatter(const char *from, size_t size, size_t item, size_t frames, char *out) {
    for (size_t i = 0; i < size; i += item) memcpy(out + i * frames, from + i, item);
}

/* Writes one stack. A null frame is zeros. */
static void write_stack(const char *const *from, const Output *o, char *out) {
    const size_t size = o->size;
    const size_t frames = (size_t)o->frames, item = o->interleave ? (size_t)o->interleave : size;
    if (!from[0]) memset(out, 0, size * frames);
    if (from[0] && item == 1 && frames == 4) {
        interleave_four(from[0], from[1], from[2], from[3], size, out);
        return;
    }
    for (size_t f = 0; f < frames; f++, out += item) {
        if (!from[f]) continue;
        /* With a constant size, each copy is one instruction. */
        if (item == 1) scatter(from[f], size, 1, frames, out);
        else if (item == 4) scatter(from[f], size, 4, frames, out);
        else if (item == 8) scatter(from[f], size, 8, frames, out);
        else scatter(from[f], size, item, frames, out);
    }
}

static void copy_stacks(Batch *batch, const Part *part, const Output *o, Stretch s) {
    const size_t item = o->size * (size_t)o->frames;
    char *out = out_of(batch, part, o, s.start);
    for (int64_t i = s.start; i < s.stop; i++) {
        const int64_t rows = part->rows[o->window][i], width = width_of(part, o, i);
        for (int64_t t = 0; t < rows; t++) {
            const char *from[MAX_FRAMES];
            for (int64_t f = 0; f < o->frames; f++) {
                const int64_t skip = frame_at(part, o, i, t, f);
                from[f] = skip == ZERO ? NULL : row_at(batch, part, i, skip, o->column, o->size);
            }
            write_stack(from, o, out + (size_t)t * item);
        }
        memset(out + (size_t)rows * item, 0, (size_t)(width - rows) * item);
        out += (size_t)width * item;
    }
}

static void copy_sums(Batch *batch, const Part *part, const Output *o, Stretch s) {
    float *restrict sums = (float *)out_of(batch, part, o, 0);
    const double gamma = batch->gamma;
    for (int64_t i = s.start; i < s.stop; i++) {
        double sum = 0;
        for (int64_t t = part->rows[STEPS][i]; t-- > 0;)
            sum = discounted(row_at(batch, part, i, t, o->column, 4), gamma,
                             gap_at(batch, part, o, i, t), sum);
        sums[i] = (float)sum;
    }
}

void copy_columns(Batch *batch, const Part *part) {
    const Output *outputs = batch->plan->outputs, *end = outputs + batch->plan->n_read;
    const int64_t n = part->n, reach = batch->reach;
    for (Stretch s = {0, 0, 0}; (s.start = s.stop) < n;) {
        s.ahead = s.start + reach < n ? reach : 0;
        s.stop = s.ahead ? least(s.start + reach, n - reach) : n;
        for (const Output *o = outputs; o < end; o++) {
            const int is_copy = o->kind == COLUMN && o->frames == 1;
            const int asks_itself = is_copy && s.ahead && o->stride <= ASKED_BYTES;
            if (s.ahead)
                ask_for_rows(batch, part, o, s.start + reach, s.stop + reach, !asks_itself);
            if (asks_itself) copy_rows(batch, part, o, s);
            else if (is_copy) copy_rows(batch, part, o, (Stretch){s.start, s.stop, 0});
            else if (o->kind == SUM) copy_sums(batch, part, o, s);
            else copy_stacks(batch, part, o, s);
        }
    }
}
