/* The gather: copies the rows at the drawn positions into a batch. */
#include "tape.h"

enum { COLUMN, MASK, KEYS, IS_TERMINATED, IS_TRUNCATED, SUM, COUNT, DISCOUNT };
enum { POSITIONS, STEPS, FIRST, AFTER, NEXT_STEP };
enum { ALIGNMENT = 64 };

/* Below this, giving up the GIL beside a busy thread costs more than the copy. */
#define RELEASE_GIL_BYTES (512 * 1024)

typedef struct { int64_t kind, window, column, offset, frames, zeros, interleave; } Output;
typedef struct { int64_t skip, rows; } Window;

/* Private copies of the arguments: once the GIL is released, another thread may change theirs. */
typedef struct {
    const Tape *tape;
    int64_t n, width, n_outputs, history;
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

static int64_t width_of(const Batch *batch, Output o) { return o.window <= STEPS ? batch->width : 1; }

/* ---- checks ---- */

static int check_positions(Batch *batch) {
    for (int64_t i = 0; i < batch->n; i++) {
        Position p = batch->positions[i];
        if (p.count < 0 || p.count > batch->width || p.steps > p.count ||
            p.steps < most(p.count - 1, 0))
            return fail("a slice does not fit the batch");
        batch->places[i] = (Place){0, 0, 0};
        if (!p.count) continue;
        int64_t lead = least(p.number, batch->history);
        if (!is_row(p.row) || !is_row(p.number) || !batch->tape->n_blocks ||
            find_place(batch->tape, p.row - lead, lead + p.steps + 1, &batch->places[i]) < 0)
            return fail("a slice is outside the tape");
        batch->places[i].lead = lead;
    }
    return 0;
}

static int check_outputs(Batch *batch, int64_t room) {
    static const int64_t item_bytes[] = {0, 4, 8, 1, 1, 4, 4, 4};
    for (int64_t i = 0; i < batch->n_outputs; i++) {
        Output o = batch->outputs[i];
        if (o.kind < COLUMN || o.kind > DISCOUNT || o.window < POSITIONS || o.window > NEXT_STEP)
            return fail("an output has an unknown kind");
        int64_t size = item_bytes[o.kind];
        if (o.kind == COLUMN || o.kind == SUM) {
            if (o.column < 0 || o.column >= batch->tape->n_columns ||
                (o.kind == SUM && batch->tape->row_bytes[o.column] != size))
                return fail("an output names no column");
            size = batch->tape->row_bytes[o.column];
        }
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
static inline void copy_rows(const Tape *tape, char *const *bases, size_t size, Place at,
                             int64_t skip, int64_t rows, char *out) {
    for (at.offset += at.lead + skip; rows > 0; at.block++) {
        int64_t held = tape->extents[at.block].rows, here = held - at.offset;
        if (here <= 0) {
            at.offset -= held;
            continue;
        }
        if (here > rows) here = rows;
        memcpy(out, bases[at.block] + (size_t)at.offset * size, (size_t)here * size);
        out += (size_t)here * size;
        rows -= here;
        at.offset = 0;
    }
}

static inline const char *row_at(const Tape *tape, char *const *bases, size_t size, Place at,
                                 int64_t skip) {
    for (at.offset += at.lead + skip; at.offset >= tape->extents[at.block].rows; at.block++)
        at.offset -= tape->extents[at.block].rows;
    return bases[at.block] + (size_t)at.offset * size;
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

static void gather_column(const Batch *batch, Output o, char *out) {
    const Tape *tape = batch->tape;
    char *const *bases = tape->bases + o.column * tape->n_blocks;
    const size_t size = (size_t)tape->row_bytes[o.column], item = size * (size_t)o.frames;
    const size_t stride = item * (size_t)width_of(batch, o);
    if (!size) return;
    /* Slices lie at random in memory, so ask for those that follow while this one is copied.
     * The hardware takes over within a long slice. */
    const size_t reach = stride < 2560 ? stride : 2560;
    const int64_t ahead = 1 + (int64_t)(4096 / (reach + 64));
    for (int64_t i = 0; i < batch->n; i++, out += stride) {
        if (i + ahead < batch->n && batch->positions[i + ahead].count) {
            Place at = batch->places[i + ahead];
            Window w = window_of(&batch->positions[i + ahead], o.window);
            size_t wanted = size * (size_t)(w.rows + o.frames - 1);
            /* As an integer, since it may point past the block; a prefetch never faults. */
            uintptr_t from = (uintptr_t)bases[at.block] +
                             (size_t)(at.offset + at.lead + w.skip - (o.frames - 1)) * size;
            size_t bytes = (from & 63) + (wanted < reach ? wanted : reach);
            for (size_t b = 0; b < bytes; b += 64) PREFETCH((const char *)((from & ~(uintptr_t)63) + b));
        }
        const Position *p = &batch->positions[i];
        Window w = window_of(p, o.window);
        if (o.frames == 1) copy_rows(tape, bases, size, batch->places[i], w.skip, w.rows, out);
        for (int64_t t = 0; o.frames > 1 && t < w.rows; t++) {
            const char *from[MAX_FRAMES];
            for (int64_t f = 0; f < o.frames; f++) {
                int64_t skip = frame_at(p, o, w.skip + t, f);
                from[f] = skip == ZERO ? NULL : row_at(tape, bases, size, batch->places[i], skip);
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
    for (int64_t i = 0; i < batch->n; i++) {
        const Position p = batch->positions[i];
        Window w = window_of(&p, o.window);
        for (int64_t t = 0; o.frames == 1 && t < w.rows; t++) keys = put_key(keys, p.row + w.skip + t);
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

static void make_sums(const Batch *batch, Output o, float *sums) {
    char *const *bases = batch->tape->bases + o.column * batch->tape->n_blocks;
    for (int64_t i = 0; i < batch->n; i++)
        if (batch->positions[i].steps) PREFETCH(row_at(batch->tape, bases, 4, batch->places[i], 0));
    for (int64_t i = 0; i < batch->n; i++) {
        double sum = 0;
        for (int64_t t = batch->positions[i].steps; t-- > 0;) {
            float reward;
            memcpy(&reward, row_at(batch->tape, bases, 4, batch->places[i], t), 4);
            sum = add_product(reward, batch->gamma, sum);
        }
        sums[i] = (float)sum;
    }
}

static void make_discounts(const Batch *batch, float *discounts) {
    for (int64_t i = 0; i < batch->n; i++) {
        const Position *p = &batch->positions[i];
        double discount = p->steps && p->ending != TERMINATED;
        for (int64_t t = 0; t < p->steps; t++) discount *= batch->gamma;
        discounts[i] = (float)discount;
    }
}

static void fill_output(const Batch *batch, Output o) {
    void *out = batch->out + o.offset;
    switch (o.kind) {
    case COLUMN: gather_column(batch, o, out); break;
    case MASK: make_mask(batch, o, out); break;
    case KEYS: make_keys(batch, o, out); break;
    case SUM: make_sums(batch, o, out); break;
    case DISCOUNT: make_discounts(batch, out); break;
    case COUNT:
        for (int64_t i = 0; i < batch->n; i++) ((int32_t *)out)[i] = (int32_t)batch->positions[i].steps;
        break;
    default: make_flags(batch, o, out);
    }
}

static int64_t run_gather(Batch *batch, Py_buffer *positions, Py_buffer *outputs, Py_buffer *out) {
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
    for (int64_t i = 0; i < batch->n_outputs; i++) fill_output(batch, batch->outputs[i]);
    if (thread) PyEval_RestoreThread(thread);
    return shift;
}

PyObject *rltask_gather(PyObject *self, PyObject *args) {
    (void)self;
    PyObject *capsule;
    Py_buffer positions, outputs, out;
    long long width;
    double gamma;
    if (!PyArg_ParseTuple(args, "Oy*Ldy*w*", &capsule, &positions, &width, &gamma, &outputs, &out))
        return NULL;
    Batch batch = {.tape = PyCapsule_GetPointer(capsule, TAPE), .width = width, .gamma = gamma};
    int64_t shift = batch.tape ? run_gather(&batch, &positions, &outputs, &out) : -1;
    free(batch.positions);
    free(batch.outputs);
    free(batch.places);
    PyBuffer_Release(&positions);
    PyBuffer_Release(&outputs);
    PyBuffer_Release(&out);
    return shift < 0 ? NULL : PyLong_FromLongLong(shift);
}
