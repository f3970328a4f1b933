/* The gather: copies the rows at the drawn positions into a batch. */
#include "helper.h"
#include "columns.h"

enum { COLUMN, MASK, KEYS, IS_TERMINATED, IS_TRUNCATED, SUM, COUNT, DISCOUNT, NUMBER, STEP_DISCOUNT };
enum { POSITIONS, STEPS, FIRST, AFTER, NEXT_STEP };
enum { ALIGNMENT = 64 };

/* Below this, giving up the GIL beside a busy thread costs more than the copy. */
#define RELEASE_GIL_BYTES (512 * 1024)
/* A shared batch is cut into parts of about this size. */
#define PART_BYTES (48 * 1024)
/* Small transitions go in parts of so many, each of which is copied while the next is fetched. */
#define PART_ROWS 16

typedef struct { int64_t kind, window, column, offset, frames, zeros, interleave, gaps; } Output;
typedef struct { int64_t skip, rows; } Window;

/* Private copies of the arguments: once the GIL is released, another thread may change theirs. */
typedef struct {
    const Columns *columns;
    int64_t n, width, n_outputs, history, part_size;
    double gamma;
    Position *positions;
    Place *places;
    Output *outputs;
    char *out;
} Batch;

static inline Window window_of(const Position *p, int64_t window) {
    switch (window) {
    case POSITIONS: return (Window){0, p->count};
    case STEPS: return (Window){0, p->steps};
    case FIRST: return (Window){0, p->steps > 0};
    case AFTER: return (Window){p->steps, p->count > 0};
    default: return (Window){p->steps, p->count > 0 && p->left > p->steps};
    }
}

static int64_t width_of(const Batch *batch, Output o) {
    return o.window <= STEPS ? batch->width : 1;
}

static const int64_t item_bytes[] = {0, 4, 8, 1, 1, 4, 4, 4, 4, 4}; /* By kind. */

/* ---- checks ---- */

static int check_positions(Batch *batch) {
    for (int64_t i = 0; i < batch->n; i++) {
        Position p = batch->positions[i];
        if (p.count < 0 || p.count > batch->width || p.steps > p.count ||
            p.steps < most(p.count - 1, 0))
            return fail("a slice does not fit the batch");
        if (p.count && (!is_row(p.row) || !is_row(p.number)))
            return fail("a slice is outside the columns");
        const int64_t lead = p.count ? least(p.number, batch->history) : 0;
        batch->places[i] = (Place){0, p.count ? p.row - lead : 0, lead};
    }
    find_blocks(batch->columns, batch->places, batch->n);
    for (int64_t i = 0; i < batch->n; i++) {
        const Position *p = &batch->positions[i];
        Place *place = &batch->places[i];
        if (p->count && settle(batch->columns, place, place->lead + p->steps + 1) < 0)
            return fail("a slice is outside the columns");
    }
    return 0;
}

static int check_outputs(Batch *batch, int64_t room) {
    for (int64_t i = 0; i < batch->n_outputs; i++) {
        Output o = batch->outputs[i];
        if (o.kind < COLUMN || o.kind > STEP_DISCOUNT || o.window < POSITIONS || o.window > NEXT_STEP)
            return fail("an output has an unknown kind");
        int64_t size = item_bytes[o.kind];
        if (o.kind == COLUMN || o.kind == SUM) {
            if (o.column < 0 || o.column >= batch->columns->n_columns ||
                (o.kind == SUM && batch->columns->row_bytes[o.column] != size))
                return fail("an output names no column");
            size = batch->columns->row_bytes[o.column];
        }
        if (o.gaps < -1 || o.gaps >= batch->columns->n_columns ||
            (o.gaps >= 0 && batch->columns->row_bytes[o.gaps] != 8))
            return fail("an output names no column");
        if (o.frames < 1 || o.frames > (o.kind == COLUMN || o.kind == KEYS ? MAX_FRAMES : 1) ||
            o.interleave < 0 || (o.interleave && size % o.interleave))
            return fail("an output has a stack that is not valid");
        if (o.offset < 0 || o.offset % ALIGNMENT || o.offset > room ||
            !product_fits(batch->n * width_of(batch, o), size, (room - o.offset) / o.frames))
            return fail("an output is outside the buffer");
        batch->history = most(batch->history, o.frames - 1);
    }
    return 0;
}

/* ---- columns ---- */

/* Copies `rows` rows that begin `skip` rows after a position, going on into the next blocks. */
static inline void copy_rows(const Columns *columns, int64_t column, size_t size, Place at,
                             int64_t skip, int64_t rows, char *out) {
    for (at.offset += at.lead + skip; rows > 0; at.extent++) {
        int64_t held = columns->extents[at.extent].rows, here = held - at.offset;
        if (here <= 0) {
            at.offset -= held;
            continue;
        }
        if (here > rows) here = rows;
        memcpy(out, address_of(columns, column, at), (size_t)here * size);
        out += (size_t)here * size;
        rows -= here;
        at.offset = 0;
    }
}

static inline const char *row_at(const Columns *columns, int64_t column, size_t size, Place at,
                                 int64_t skip) {
    for (at.offset += at.lead + skip; at.offset >= columns->extents[at.extent].rows; at.extent++)
        at.offset -= columns->extents[at.extent].rows;
    return address_of(columns, column, at);
}

/* Returns how far after a position a stack's frame lies, or ZERO if it is filled with zeros. */
#define ZERO INT64_MIN
static inline int64_t frame_at(const Position *p, Output o, int64_t t, int64_t frame) {
    int64_t skip = t - (o.frames - 1 - frame);
    return skip >= -p->number ? skip : o.zeros ? ZERO : -p->number;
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
static void write_stack(const char *const *from, Output o, size_t size, char *out) {
    const size_t frames = (size_t)o.frames, item = o.interleave ? (size_t)o.interleave : size;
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

static inline void prefetch(uintptr_t from, size_t size) {
    for (uintptr_t line = from & ~(uintptr_t)63; line < from + size; line += 64)
        PREFETCH((const char *)line);
}

static inline int is_small_rows(const Batch *batch, Output o) {
    return (o.kind == COLUMN || o.kind == SUM) && o.window > STEPS && o.frames == 1 &&
           batch->columns->row_bytes[o.column] <= 512;
}

/* Asks for the single rows that some positions will read, such as those of transitions. */
static void prefetch_rows(const Batch *batch, int64_t start, int64_t stop) {
    for (const Output *o = batch->outputs; o < batch->outputs + batch->n_outputs; o++) {
        if (!is_small_rows(batch, *o) || !batch->columns->n_blocks) continue;
        const size_t size = (size_t)batch->columns->row_bytes[o->column];
        for (int64_t i = start; i < stop; i++) {
            const Place at = batch->places[i];
            const int64_t skip = o->window >= AFTER ? batch->positions[i].steps : 0;
            const uintptr_t from =
                (uintptr_t)address_of(batch->columns, o->column, at) + (size_t)(at.lead + skip) * size;
            /* Its last byte by itself, since whether that is on another line cannot be foreseen. */
            for (size_t b = 0; b < size; b += 64) PREFETCH((const char *)(from + b));
            if (size > 4) PREFETCH((const char *)(from + size - 1));
        }
    }
}

/* Here the calls and branches of the general case would cost more than the copies. */
static void gather_rows(const Batch *batch, Output o, char *out) {
    const size_t size = (size_t)batch->columns->row_bytes[o.column];
    for (int64_t i = 0; size && i < batch->n; i++, out += size) {
        const Window w = window_of(&batch->positions[i], o.window);
        if (w.rows)
            copy_small(out, row_at(batch->columns, o.column, size, batch->places[i], w.skip), size);
        else memset(out, 0, size);
    }
}

static void gather_column(const Batch *batch, Output o, char *out) {
    const Columns *columns = batch->columns;
    const size_t size = (size_t)columns->row_bytes[o.column], item = size * (size_t)o.frames;
    const size_t stride = item * (size_t)width_of(batch, o);
    if (!size) return;
    /* Slices lie at random in memory, so ask for those that follow while this one is copied.
     * The hardware takes over within a long slice. */
    const size_t reach = stride < 8192 ? stride : 8192;
    const int64_t ahead = 1 + (int64_t)(4096 / (reach + 64));
    for (int64_t i = 0; i < batch->n; i++, out += stride) {
        if (i + ahead < batch->n && batch->positions[i + ahead].count) {
            Place at = batch->places[i + ahead];
            Window w = window_of(&batch->positions[i + ahead], o.window);
            size_t wanted = size * (size_t)(w.rows + o.frames - 1);
            /* As an integer, since it may point past the block; a prefetch never faults. */
            uintptr_t from = (uintptr_t)address_of(columns, o.column, at) +
                             (size_t)(at.lead + w.skip - (o.frames - 1)) * size;
            prefetch(from, wanted < reach ? wanted : reach);
        }
        const Position *p = &batch->positions[i];
        Window w = window_of(p, o.window);
        if (o.frames == 1) copy_rows(columns, o.column, size, batch->places[i], w.skip, w.rows, out);
        for (int64_t t = 0; o.frames > 1 && t < w.rows; t++) {
            const char *from[MAX_FRAMES];
            for (int64_t f = 0; f < o.frames; f++) {
                int64_t skip = frame_at(p, o, w.skip + t, f);
                from[f] = skip == ZERO ? NULL
                                       : row_at(columns, o.column, size, batch->places[i], skip);
            }
            write_stack(from, o, size, out + (size_t)t * item);
        }
        size_t filled = item * (size_t)w.rows;
        if (filled < stride) memset(out + filled, 0, stride - filled);
    }
}

/* ---- what the gather makes ---- */

static void make_mask(const Batch *batch, Output o, float *mask) {
    const int64_t width = width_of(batch, o);
    for (int64_t i = 0, before = -1; i < batch->n; i++, mask += width) {
        int64_t rows = window_of(&batch->positions[i], o.window).rows;
        if (width == 1) {
            *mask = (float)rows;
        } else if (rows == before) {
            memcpy(mask, mask - width, (size_t)width * 4);
        } else {
            for (int64_t t = 0; t < rows; t++) mask[t] = 1;
            memset(mask + rows, 0, (size_t)(width - rows) * 4);
        }
        before = rows;
    }
}

static inline uint32_t *put_key(uint32_t *keys, int64_t row) {
    keys[0] = (uint32_t)row;
    keys[1] = (uint32_t)(row >> 32);
    return keys + 2;
}

static void make_keys(const Batch *batch, Output o, uint32_t *keys) {
    const int is_single = width_of(batch, o) == 1 && o.frames == 1;
    for (int64_t i = 0; i < batch->n; i++) {
        const Position p = batch->positions[i];
        Window w = window_of(&p, o.window);
        if (is_single) {
            keys = put_key(keys, w.rows ? p.row + w.skip : 0);
            continue;
        }
        for (int64_t t = 0; o.frames == 1 && t < w.rows; t++)
            keys = put_key(keys, p.row + w.skip + t);
        for (int64_t t = 0; o.frames > 1 && t < w.rows; t++)
            for (int64_t f = 0; f < o.frames; f++) {
                int64_t skip = frame_at(&p, o, w.skip + t, f);
                keys = put_key(keys, skip == ZERO ? 0 : p.row + skip);
            }
        size_t padding = (size_t)((width_of(batch, o) - w.rows) * o.frames);
        if (padding) memset(keys, 0, padding * 8);
        keys += 2 * padding;
    }
}

static void make_flags(const Batch *batch, Output o, char *flags) {
    const int64_t width = width_of(batch, o);
    const int64_t ending = o.kind == IS_TERMINATED ? TERMINATED : TRUNCATED;
    memset(flags, 0, (size_t)(batch->n * width));
    for (int64_t i = 0; i < batch->n; i++)
        if (batch->positions[i].ending == ending && batch->positions[i].steps)
            flags[i * width + least(batch->positions[i].steps, width) - 1] = 1;
}

/* Returns where the gap of a position's step t lies, or null if the store has no discounts. */
static inline const char *gap_at(const Batch *batch, Output o, int64_t i, int64_t t) {
    if (o.gaps < 0) return NULL;
    return row_at(batch->columns, o.gaps, 8, batch->places[i], t);
}

static void make_sums(const Batch *batch, Output o, float *sums) {
    for (int64_t i = 0; i < batch->n; i++) {
        double sum = 0;
        for (int64_t t = batch->positions[i].steps; t-- > 0;)
            sum = discounted(row_at(batch->columns, o.column, 4, batch->places[i], t), batch->gamma,
                             gap_at(batch, o, i, t), sum);
        sums[i] = (float)sum;
    }
}

static void make_discounts(const Batch *batch, Output o, float *discounts) {
    for (int64_t i = 0; i < batch->n; i++) {
        const Position *p = &batch->positions[i];
        double discount = 1;
        for (int64_t t = 0; t < p->steps; t++)
            discount *= factor_of(batch->gamma, gap_at(batch, o, i, t));
        discounts[i] = p->steps && p->ending != TERMINATED ? (float)discount : 0;
    }
}

static void make_step_discounts(const Batch *batch, Output o, float *discounts) {
    const int64_t width = width_of(batch, o);
    memset(discounts, 0, (size_t)(batch->n * width) * 4);
    for (int64_t i = 0; i < batch->n; i++)
        for (int64_t t = 0; t < least(batch->positions[i].steps, width); t++)
            discounts[i * width + t] = (float)factor_of(1, gap_at(batch, o, i, t));
}

static void make_numbers(const Batch *batch, Output o, int32_t *numbers) {
    const int64_t width = width_of(batch, o), n = batch->n;
    const Position *restrict positions = batch->positions;
    if (width == 1) {
        for (int64_t i = 0; i < n; i++)
            numbers[i] = positions[i].steps ? (int32_t)least(positions[i].number, INT32_MAX) : 0;
        return;
    }
    for (int64_t i = 0; i < n; i++, numbers += width) {
        const int64_t rows = least(positions[i].steps, width), first = positions[i].number;
        const int32_t exact = (int32_t)(first < INT32_MAX ? least(rows, INT32_MAX - first) : 0);
        for (int32_t t = 0; t < exact; t++) numbers[t] = (int32_t)first + t;
        for (int64_t t = exact; t < width; t++) numbers[t] = t < rows ? INT32_MAX : 0;
    }
}

static void fill_output(const Batch *batch, Output o, void *out) {
    switch (o.kind) {
    case COLUMN: (is_small_rows(batch, o) ? gather_rows : gather_column)(batch, o, out); break;
    case MASK: make_mask(batch, o, out); break;
    case KEYS: make_keys(batch, o, out); break;
    case SUM: make_sums(batch, o, out); break;
    case DISCOUNT: make_discounts(batch, o, out); break;
    case NUMBER: make_numbers(batch, o, out); break;
    case STEP_DISCOUNT: make_step_discounts(batch, o, out); break;
    case COUNT:
        for (int64_t i = 0; i < batch->n; i++)
            ((int32_t *)out)[i] = (int32_t)batch->positions[i].steps;
        break;
    default: make_flags(batch, o, out);
    }
}

static void fill_part(const void *whole, int64_t number) {
    Batch part = *(const Batch *)whole;
    const int64_t first = number * part.part_size;
    const int64_t end = least(first + part.part_size, part.n);
    if (!first) prefetch_rows(&part, 0, end);
    prefetch_rows(&part, end, least(end + part.part_size, part.n));
    part.n = end - first;
    part.positions += first;
    part.places += first;
    for (int64_t i = 0; i < part.n_outputs; i++) {
        const Output o = part.outputs[i];
        const int64_t size =
            o.kind == COLUMN ? part.columns->row_bytes[o.column] : item_bytes[o.kind];
        const int64_t width = o.kind >= SUM && o.kind <= DISCOUNT ? 1 : width_of(&part, o);
        fill_output(&part, o, part.out + o.offset + first * width * o.frames * size);
    }
}

static int64_t run_gather(Batch *batch, View *positions, View *outputs, View *out, int is_shared) {
    batch->n = count_of(positions, sizeof(Position));
    batch->n_outputs = count_of(outputs, sizeof(Output));
    if (batch->n < 0 || batch->n_outputs < 0) return -1;
    if (batch->n < 1 || batch->n_outputs < 1 || batch->width < 1 ||
        !product_fits(batch->n, batch->width, MAX_ROW))
        return fail("the batch has the wrong size");
    batch->positions = malloc((size_t)positions->len);
    batch->outputs = malloc((size_t)outputs->len);
    batch->places = malloc((size_t)batch->n * sizeof(Place));
    if (!batch->positions || !batch->outputs || !batch->places) {
        PyErr_NoMemory();
        return -1;
    }
    memcpy(batch->positions, positions->buf, (size_t)positions->len);
    memcpy(batch->outputs, outputs->buf, (size_t)outputs->len);
    int64_t shift = (int64_t)(-(uintptr_t)out->buf % ALIGNMENT);
    if (check_outputs(batch, out->len - shift) < 0 || check_positions(batch) < 0) return -1;
    batch->out = (char *)out->buf + shift;

    PyThreadState *thread = out->len >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    if (batch->outputs[0].window > STEPS && out->len / batch->n < PART_BYTES / PART_ROWS)
        batch->part_size = PART_ROWS;
    else
        batch->part_size =
            is_shared ? most(batch->n / most(out->len / PART_BYTES, 1), 1) : batch->n;
    const int64_t parts = (batch->n - 1) / batch->part_size + 1;
    if (is_shared) share(fill_part, batch, parts);
    else for (int64_t part = 0; part < parts; part++) fill_part(batch, part);
    if (thread) PyEval_RestoreThread(thread);
    return shift;
}

FUNCTION(gather) {
    Arguments a = {args, n_args, 0};
    Batch batch = {.columns = next_columns(&a)};
    View positions = READ(&a);
    batch.width = next_integer(&a);
    batch.gamma = next_number(&a);
    View outputs = READ(&a), out = WRITTEN_TO(&a);
    const int is_shared = a.left > 0 && next_integer(&a);
    const int64_t shift =
        a.has_failed ? -1 : run_gather(&batch, &positions, &outputs, &out, is_shared);
    free(batch.positions);
    free(batch.outputs);
    free(batch.places);
    return shift < 0 ? NULL : PyLong_FromLongLong(shift);
}
