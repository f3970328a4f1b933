/* The gather: copies the rows at the drawn positions into a batch.
 *
 * It goes through the positions in parts. For each output in turn it copies this part's rows, and
 * meanwhile asks memory for the next part's, in a loop that has no choice left to make.
 */
#include "helper.h"
#include "columns.h"
#include "plan.h"

/* A batch that two threads fill is cut into shares of about this size. */
#define SHARE_BYTES (64 * 1024)
/* A part has so many positions, or fewer if they would fill over half a first-level cache. */
#define PART 32
#define PART_BYTES (16 * 1024)
/* Beyond so many bytes of a slice, the hardware asks for the rest by itself. */
#define ASKED_BYTES 8192

typedef struct {
    const Plan *plan;
    const Columns *columns;
    const Position *positions;
    double gamma;
    char *out;
    int64_t n, part_size, share_size;
    volatile int has_failed; /* Some position is not valid, so the batch will be thrown away. */
} Batch;

/* A row of every column: the `at`-th of a block. */
typedef struct { char *const *bases; size_t at; } Row;

/* A checked copy of some positions: once the GIL is released, another thread may change those. */
typedef struct {
    int64_t start, n, row[PART];
    int64_t at[PART + 1];          /* Where each begins in [B, L]. All up to the next is its own. */
    int32_t rows[N_WINDOWS][PART]; /* How many each window covers. */
    int32_t is_whole[PART];        /* Whether its steps fill the width, and lie in one extent. */
    int32_t ending[PART], number[PART];
    int is_usual;                  /* Whether all are whole. Some may still have no next step. */
    const Extent *extent[PART];    /* Of `row`. It means nothing for padding. */
    Row first[PART], after[PART];
} Part;

/* ---- finding rows ---- */

static inline Row row_in(const Columns *columns, const Extent *e, int64_t row) {
    return (Row){bases_of(columns, e), (size_t)(row - e->first + e->offset)};
}

static inline const char *address(Row row, int64_t column, size_t size) {
    return row.bases[column] + row.at * size;
}

/* As `extent_of`, for a row that is likely to lie in a known extent. */
static inline const Extent *extent_near(const Columns *columns, const Extent *e, int64_t row) {
    return (uint64_t)(row - e->first) < (uint64_t)e->rows ? e : extent_of(columns, row);
}

static inline uint64_t begin_of(const Batch *batch, int64_t i) {
    const uint64_t width = (uint64_t)batch->plan->width;
    return i < batch->n ? (uint64_t)i * width + (uint64_t)batch->positions[i].shift
                        : (uint64_t)batch->plan->n * width;
}

/* Returns how many rows of an output a position has, its padding included. */
static inline int64_t width_of(const Part *part, const Output *o, int64_t i) {
    return o->width == 1 ? 1 : part->at[i + 1] - part->at[i];
}

/* Sets `at`, and says whether each position has room up to the next. */
static inline int find_begins(const Batch *batch, Part *restrict part, int64_t n) {
    const uint64_t end = begin_of(batch, batch->n);
    uint64_t at = begin_of(batch, part->start);
    int is_valid = at <= end;
    part->at[0] = (int64_t)at;
    for (int64_t i = 0; i < n; i++) {
        const uint64_t next = begin_of(batch, part->start + i + 1);
        is_valid &= (next <= end) & (next >= at + (uint64_t)part->rows[POSITIONS][i]);
        if (next - at != (uint64_t)batch->plan->width) part->is_whole[i] = part->is_usual = 0;
        part->at[i + 1] = (int64_t)(at = next);
    }
    return is_valid;
}

/* Takes a position of any kind, whose extent has been guessed. Says whether it is valid. */
static int take_unusual(const Batch *batch, Position p, Part *restrict part, int64_t i) {
    const Columns *columns = batch->columns;
    if ((uint64_t)p.count > (uint64_t)batch->plan->width ||
        (uint64_t)p.count - (uint64_t)p.steps > 1 ||
        (uint64_t)(p.row | p.number | p.steps) >= MAX_ROW)
        return 0;
    part->is_whole[i] = p.steps == batch->plan->width;
    part->first[i] = part->after[i] = (Row){columns->bases, 0};
    if (p.count) {
        const Extent *e = part->extent[i] = extent_from(columns, part->extent[i], p.row);
        const Extent *last = e ? extent_near(columns, e, p.row + p.steps) : NULL;
        if (!last) return 0;
        part->first[i] = row_in(columns, e, p.row);
        part->after[i] = row_in(columns, last, p.row + p.steps);
        part->is_whole[i] &= e == last;
    }
    part->rows[POSITIONS][i] = (int32_t)p.count;
    part->rows[STEPS][i] = (int32_t)p.steps;
    part->rows[FIRST][i] = p.steps > 0;
    part->rows[AFTER][i] = p.count > 0;
    part->rows[NEXT_STEP][i] = p.count > 0 && p.left > p.steps;
    part->ending[i] = (int32_t)p.ending;
    part->number[i] = (int32_t)least(p.number, INT32_MAX);
    part->is_usual = 0;
    return 1;
}

/* Takes the positions from `start` on, up to `stop`. If one is not valid, it takes none. */
static void take_part(Batch *batch, int64_t start, int64_t stop, Part *restrict part) {
    const Columns columns = *batch->columns;
    const Position *positions = batch->positions + start;
    const int64_t n = least(stop - start, batch->part_size), width = batch->plan->width;
    part->n = 0;
    if (n < 1) return;
    for (int64_t i = 0; i < n; i++) { /* By itself, so that these waits for memory overlap. */
        PREFETCH(part->extent[i] = guess_extent(&columns, part->row[i] = positions[i].row));
        PREFETCH(part->extent[i] + 1);
    }
    if (!part->is_usual) /* Else it has these from its last turn, which was at least as long. */
        for (int64_t i = 0; i < n; i++) {
            part->rows[POSITIONS][i] = part->rows[STEPS][i] = (int32_t)width;
            part->rows[FIRST][i] = part->rows[AFTER][i] = part->is_whole[i] = 1;
        }
    part->is_usual = 1;
    for (int64_t i = 0; i < n; i++) {
        for (; i < n; i++) { /* With no call, so all in registers. */
            const Position *p = positions + i;
            const int64_t row = part->row[i], number = p->number;
            const Extent *e = part->extent[i] + (part->extent[i][1].first <= row);
            if ((p->count ^ width) | (p->steps ^ width) | number >> 31 ||
                !has_row(e, row) || row - e->first + width >= e->rows)
                break;
            const Row first = part->first[i] = row_in(&columns, part->extent[i] = e, row);
            part->after[i] = (Row){first.bases, first.at + (size_t)width};
            part->number[i] = (int32_t)number;
            part->ending[i] = (int32_t)p->ending;
            part->rows[NEXT_STEP][i] = p->left > width;
        }
        if (i == n) break;
        Position p = positions[i];
        p.row = part->row[i];
        if (!take_unusual(batch, p, part, i)) goto failed;
    }
    part->start = start;
    if (width > 1 && !find_begins(batch, part, n)) goto failed;
    part->n = n;
    return;
failed:
    batch->has_failed = 1;
}

/* Returns how far after a position an output's window begins. */
static inline int64_t skip_of(const Part *part, const Output *o, int64_t i) {
    return o->window >= AFTER ? part->rows[STEPS][i] : 0;
}

/* Returns a column's row so far after a position. If there is none, the batch fails. */
static inline const char *row_at(Batch *batch, const Part *part, int64_t i, int64_t skip,
                                 int64_t column, size_t size) {
    const Extent *e = extent_near(batch->columns, part->extent[i], part->row[i] + skip);
    if (!e) batch->has_failed = 1;
    const Row row = e ? row_in(batch->columns, e, part->row[i] + skip) : part->first[i];
    return address(row, column, size);
}

/* Returns how far after a position a stack's frame lies, or ZERO if it is filled with zeros. */
#define ZERO INT64_MIN
static inline int64_t frame_at(const Part *part, const Output *o, int64_t i, int64_t t, int64_t f) {
    const int64_t skip = skip_of(part, o, i) + t - (o->frames - 1 - f);
    return skip >= -part->number[i] ? skip : o->zeros ? ZERO : -part->number[i];
}

/* ---- columns ---- */

/* Its last byte by itself, since whether that is on another line cannot be foreseen. */
static inline void ask_for(const char *from, size_t size) {
    for (size_t at = 0; at < size; at += 64) PREFETCH(from + at);
    PREFETCH(from + size - 1);
}

static inline size_t asked_of(size_t stride) { return stride < ASKED_BYTES ? stride : ASKED_BYTES; }

/* Says for each position whether an output's bytes are simply a copy of as many in one block. */
static inline const int32_t *are_plain(const Part *part, const Output *o) {
    return o->width == 1 ? part->rows[o->window] : part->is_whole;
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

/* Asks memory for what an output will read of a part: of all its positions, or the unusual. */
static void ask_for_rows(const Batch *batch, const Part *part, const Output *o, int is_all) {
    const int32_t *is_plain = are_plain(part, o);
    const Row *from = rows_of(part, o);
    const size_t size = o->size, asked = asked_of(o->stride);
    const int64_t n = part->n, column = o->column, is_stack = o->frames > 1;
    if (part->is_usual && !is_stack && asked <= 8) {
        for (int64_t i = 0; i < n; i++) PREFETCH(address(from[i], column, size));
        return;
    }
    for (int64_t i = 0; i < n; i++)
        if (!is_plain[i] || is_stack) {
            if (part->rows[o->window][i]) ask_for_slice(batch, part, o, i);
        } else if (is_all) {
            ask_for(address(from[i], column, size), asked);
        }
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

/* Copies from `unit` to twice so many bytes for each position: two moves, for a constant unit.
 * With each it asks for as many of a position `ahead`, so that memory is never left idle. */
static ALWAYS_INLINE void copy_each(Batch *batch, const Part *part, const Row *ahead,
                                    const Output *o, size_t size, size_t stride, size_t unit,
                                    char *out) {
    const int32_t *is_plain = are_plain(part, o);
    const Row *from = rows_of(part, o);
    for (int64_t i = 0, n = part->n, column = o->column; i < n; i++) {
        int64_t stop = part->is_usual && o->window != NEXT_STEP ? n : i;
        while (stop < n && is_plain[stop]) stop++;
        for (; i < stop; i++, out += stride) { /* With no call, so all in registers. */
            const char *rows = address(from[i], column, size);
            const char *later = address(ahead[i], column, size);
            if (unit > 64) ask_for(later, asked_of(stride));
            if (unit <= 64) PREFETCH(later);
            if (unit == 64) PREFETCH(later + 64);
            if (unit >= 8 && unit <= 64) PREFETCH(later + stride - 1);
            memcpy(out, rows, unit);
            if (stride != unit) memcpy(out + stride - unit, rows + stride - unit, unit);
        }
        if (i == n) break;
        if (batch->columns->n_blocks) ask_for(address(ahead[i], column, size), asked_of(stride));
        out = copy_slice(batch, part, o, i, out);
    }
}

static void copy_rows(Batch *batch, const Part *part, const Row *ahead, const Output *o,
                      char *out) {
    const size_t size = o->size, stride = o->stride;
    if (stride == 1) copy_each(batch, part, ahead, o, 1, 1, 1, out);
    else if (stride < 4) copy_each(batch, part, ahead, o, size, stride, 2, out);
    else if (stride == 4 && size == 4) copy_each(batch, part, ahead, o, 4, 4, 4, out);
    else if (stride == 8 && size == 8) copy_each(batch, part, ahead, o, 8, 8, 8, out);
    else if (stride <= 8) copy_each(batch, part, ahead, o, size, stride, 4, out);
    else if (stride <= 16) copy_each(batch, part, ahead, o, size, stride, 8, out);
    else if (stride <= 32) copy_each(batch, part, ahead, o, size, stride, 16, out);
    else if (stride <= 64) copy_each(batch, part, ahead, o, size, stride, 32, out);
    else if (stride <= 128) copy_each(batch, part, ahead, o, size, stride, 64, out);
    else copy_each(batch, part, ahead, o, size, stride, stride, out);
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

static void copy_stacks(Batch *batch, const Part *part, const Output *o, char *out) {
    const size_t item = o->size * (size_t)o->frames;
    for (int64_t i = 0; i < part->n; i++) {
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

/* ---- what the gather makes. Each has a loop for a width of 1, which vectorizes. ---- */

/* Sets to zero what follows each position's rows. */
static inline void pad(const Part *part, const Output *o, const int32_t *rows, char *out) {
    for (int64_t i = 0; i < part->n; i++) {
        const int64_t end = part->at[i] + rows[i], padding = part->at[i + 1] - end;
        if (padding)
            memset(out + (size_t)(end - part->at[0]) * o->size, 0, (size_t)padding * o->size);
    }
}

static void make_mask(const Part *part, const Output *o, float *restrict mask) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++) mask[i] = (float)rows[i];
        return;
    }
    for (int64_t t = 0; t < part->at[part->n] - part->at[0]; t++) mask[t] = 1;
    pad(part, o, rows, (char *)mask);
}

static void make_keys(const Part *part, const Output *o, int64_t *restrict keys) {
    const int32_t *rows = part->rows[o->window];
    const int64_t frames = o->frames, *at = part->at;
    if (frames == 1 && o->window < AFTER && o->width == 1) {
        for (int64_t i = 0; i < part->n; i++) keys[i] = part->row[i] & (int64_t)-rows[i];
    } else if (frames == 1 && o->window < AFTER) {
        for (int64_t i = 0; i < part->n; i++)
            for (int64_t t = 0; t < rows[i]; t++) keys[at[i] - at[0] + t] = part->row[i] + t;
        pad(part, o, rows, (char *)keys);
    } else {
        for (int64_t i = 0; i < part->n; i++)
            for (int64_t t = 0; t < width_of(part, o, i); t++)
                for (int64_t f = 0; f < frames; f++) {
                    const int64_t skip = t < rows[i] ? frame_at(part, o, i, t, f) : ZERO;
                    *keys++ = skip == ZERO ? 0 : part->row[i] + skip;
                }
    }
}

static inline void make_flags(const Part *part, const Output *o, char *restrict flags) {
    const int32_t *steps = part->rows[STEPS];
    const int32_t ending = o->kind == IS_TERMINATED ? TERMINATED : TRUNCATED;
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++)
            flags[i] = (part->ending[i] == ending) & (steps[i] > 0);
        return;
    }
    memset(flags, 0, (size_t)(part->at[part->n] - part->at[0]));
    for (int64_t i = 0; i < part->n; i++)
        if (part->ending[i] == ending && steps[i])
            flags[part->at[i] - part->at[0] + steps[i] - 1] = 1;
}

static void make_numbers(const Part *part, const Output *o, uint32_t *restrict numbers) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++) numbers[i] = part->number[i] & -(rows[i] > 0);
        return;
    }
    for (int64_t i = 0; i < part->n; i++) {
        uint32_t *own = numbers + (part->at[i] - part->at[0]);
        for (int32_t t = 0; t < rows[i]; t++) own[t] = (uint32_t)part->number[i] + (uint32_t)t;
        for (int64_t t = INT32_MAX - part->number[i]; t < rows[i]; t++) own[t] = INT32_MAX;
    }
    pad(part, o, rows, (char *)numbers);
}

static void make_segments(const Batch *batch, const Part *part, const Output *o,
                          int32_t *restrict out) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        memcpy(out, rows, (size_t)part->n * 4);
        return;
    }
    int64_t first = part->start; /* Of the positions in a row of the batch. */
    while (first && begin_of(batch, first) % (uint64_t)o->width) first--;
    for (int64_t i = 0; i < part->n; i++) {
        if (part->at[i] % o->width == 0) first = part->start + i;
        const int32_t number = (int32_t)(part->start + i - first + 1);
        for (int32_t t = 0; t < rows[i]; t++) out[part->at[i] - part->at[0] + t] = number;
    }
    pad(part, o, rows, (char *)out);
}

static void make_begins(const Part *part, const Output *o, char *flags) {
    for (int64_t i = 0; i < part->n; flags += width_of(part, o, i++)) {
        memset(flags, 0, (size_t)width_of(part, o, i));
        if (part->rows[o->window][i]) *flags = 1;
    }
}

/* Returns where the gap of a position's step t lies, or null if the store has no discounts. */
static inline const char *gap_at(Batch *batch, const Part *part, const Output *o, int64_t i,
                                 int64_t t) {
    return o->gaps < 0 ? NULL : row_at(batch, part, i, t, o->gaps, 8);
}

static inline void make_sums(Batch *batch, const Part *part, const Output *o,
                             float *restrict sums) {
    const int32_t *steps = part->rows[STEPS];
    const double gamma = batch->gamma;
    for (int64_t i = 0; i < part->n; i++) {
        double sum = 0;
        for (int64_t t = steps[i]; t-- > 0;)
            sum = discounted(row_at(batch, part, i, t, o->column, 4), gamma,
                             gap_at(batch, part, o, i, t), sum);
        sums[i] = (float)sum;
    }
}

static inline void make_discounts(Batch *batch, const Part *part, const Output *o,
                                  float *restrict discounts) {
    const int32_t *steps = part->rows[STEPS];
    const double gamma = batch->gamma;
    if (batch->plan->width == 1 && o->gaps < 0) {
        for (int64_t i = 0; i < part->n; i++)
            discounts[i] = (float)gamma * (float)(steps[i] & (part->ending[i] != TERMINATED));
        return;
    }
    for (int64_t i = 0; i < part->n; i++) {
        double discount = 1;
        for (int64_t t = 0; t < steps[i]; t++)
            discount *= factor_of(gamma, gap_at(batch, part, o, i, t));
        discounts[i] = steps[i] && part->ending[i] != TERMINATED ? (float)discount : 0;
    }
}

static void make_step_discounts(Batch *batch, const Part *part, const Output *o, float *discounts) {
    for (int64_t i = 0; i < part->n; i++)
        for (int64_t t = 0; t < width_of(part, o, i); t++)
            *discounts++ =
                t < part->rows[STEPS][i] ? (float)factor_of(1, gap_at(batch, part, o, i, t)) : 0;
}

/* ---- the batch ---- */

static inline void fill_output(Batch *batch, const Part *part, const Row *ahead, const Output *o,
                               void *out) {
    switch (o->kind) {
    case COLUMN:
        if (o->frames == 1) copy_rows(batch, part, ahead, o, out);
        else copy_stacks(batch, part, o, out);
        break;
    case MASK: make_mask(part, o, out); break;
    case KEYS: make_keys(part, o, out); break;
    case SUM: make_sums(batch, part, o, out); break;
    case COUNT: memcpy(out, part->rows[STEPS], (size_t)part->n * 4); break;
    case DISCOUNT: make_discounts(batch, part, o, out); break;
    case NUMBER: make_numbers(part, o, out); break;
    case STEP_DISCOUNT: make_step_discounts(batch, part, o, out); break;
    case SEGMENT: make_segments(batch, part, o, out); break;
    case BEGINS: make_begins(part, o, out); break;
    default: make_flags(part, o, out);
    }
}

static void fill_share(void *whole, int64_t number, int Py_UNUSED(thread)) {
    Batch *batch = whole;
    const Output *outputs = batch->plan->outputs, *end = outputs + batch->plan->n_outputs;
    int64_t start = number * batch->share_size;
    const int64_t stop = least(start + batch->share_size, batch->n);
    Part parts[2], *part = parts, *next = parts + 1;
    part->n = part->is_usual = next->is_usual = 0;
    do {
        take_part(batch, start + part->n, stop, next);
        for (const Output *o = outputs; o < end; o++) {
            if (!o->size) continue;
            const int asks_itself = o->kind == COLUMN && o->frames == 1 && next->n == part->n;
            if (next->n && reads_column(o) && !(asks_itself && next->is_usual))
                ask_for_rows(batch, next, o, !asks_itself);
            if (!part->n) continue;
            const int64_t at = o->width == 1 ? start : part->at[0];
            const size_t before = (size_t)(at * o->frames) * o->size;
            if (!start && before) memset(batch->out + o->offset, 0, before);
            const Row *ahead = rows_of(asks_itself ? next : part, o);
            fill_output(batch, part, ahead, o, batch->out + o->offset + before);
        }
        start += part->n;
        Part *done = part;
        part = next;
        next = done;
    } while (part->n);
}

/* A batch may have more positions than rows, unless an output has one value for each. */
static int check_columns(const Plan *plan, const Columns *c, int64_t n) {
    for (const Output *o = plan->outputs; o < plan->outputs + plan->n_outputs; o++) {
        if (n < plan->n || (n > plan->n && o->width == 1))
            return fail("the positions have the wrong size or alignment");
        if ((reads_column(o) &&
             (o->column >= c->n_columns || c->row_bytes[o->column] != (int64_t)o->size)) ||
            (o->gaps >= 0 && (o->gaps >= c->n_columns || c->row_bytes[o->gaps] != 8)))
            return fail("an output names no column");
    }
    return 0;
}

static int fill(Batch *batch) {
    const Plan *plan = batch->plan;
    const int64_t each = most(plan->size / batch->n, 1);
    batch->part_size = least(PART, most(PART_BYTES / each, 1));
    batch->share_size = plan->is_shared ? least(SHARE_BYTES / each + 1, 8 * PART) : batch->n;
    PyThreadState *thread = plan->size >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    do_parts(fill_share, batch, (batch->n - 1) / batch->share_size + 1, plan->is_shared);
    rest();
    if (thread) PyEval_RestoreThread(thread);
    return batch->has_failed ? fail("a slice is outside the columns or the batch") : 0;
}

FUNCTION(gather) {
    Arguments a = {args, n_args, 0};
    PyObject *capsule = next_object(&a);
    const Plan *plan = capsule ? PyCapsule_GetPointer(capsule, PLAN) : NULL;
    a.has_failed = !plan;
    const Columns *columns = next_columns(&a);
    const View positions = READ(&a);
    const double gamma = next_number(&a);
    PyObject *spares = next_of_type(&a, &PyList_Type);
    const int64_t n = a.has_failed ? -1 : count_of(&positions, sizeof(Position));
    if (n < 0 || check_columns(plan, columns, n) < 0) return NULL;
    PyObject *pair = pair_for(plan, spares);
    if (!pair) return NULL;
    Batch batch = {plan, columns, positions.buf, gamma, bytes_of(pair), n, 0, 0, 0};
    return batch_of(pair, plan->size && plan->n_outputs ? fill(&batch) : 0);
}
