/* The gather: finds the drawn rows and copies them into a batch.
 *
 * twin.py says what each function computes, and must give the same bytes. No argument is
 * trusted: every index is checked against the buffer that it reaches into.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__GNUC__)
/* Into the second-level cache, which has room for more misses in flight than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address) ((void)0)
#endif

/* The same numbers as in layout.py and trajectory.py. */
enum { ROWS, NEXT, MASK, IS_TERMINATED, IS_TRUNCATED, KEYS, ONES };
enum { TERMINATED = 1, TRUNCATED = 2, ENDING = 3 };
enum { ALIGNMENT = 64 };

/* Below this, giving up the GIL beside a busy thread costs more than the copy. */
#define RELEASE_GIL_BYTES (512 * 1024)
/* Far from overflow even when two such numbers are added. */
#define MAX_ROW (INT64_C(1) << 61)
#define TAPE "rltask.tape"

typedef struct { int64_t row, steps, epoch, flags; } Entry;
typedef struct { int64_t row, count, steps, ending; } Position;
typedef struct { int64_t kind, column, offset; } Output;
typedef struct { int64_t first, rows; } Extent;
typedef struct { int64_t block, offset; } Place;

typedef struct {
    int64_t n_blocks, n_columns, n_views;
    Extent *extents;
    int64_t *row_bytes;
    const char **bases; /* [column][block] */
    Py_buffer *views;   /* Keeps every base alive. */
} Tape;

static int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

/* Returns how many records of this size a buffer of 8-byte numbers holds, or -1. */
static int64_t count_of(const Py_buffer *buffer, size_t size) {
    if ((size_t)buffer->len % size || (buffer->len && (uintptr_t)buffer->buf % 8))
        return fail("an array has the wrong size or alignment");
    return (int64_t)((size_t)buffer->len / size);
}

/* Says whether a * b <= limit, for a and b of 0 or more. */
static int product_fits(int64_t a, int64_t b, int64_t limit) {
    return limit >= 0 && (b == 0 || a <= limit / b);
}

/* ---- attach ---- */

static void free_tape(Tape *tape) {
    for (int64_t i = 0; i < tape->n_views; i++) PyBuffer_Release(&tape->views[i]);
    free(tape->extents);
    free(tape->row_bytes);
    free((void *)tape->bases);
    free(tape->views);
    free(tape);
}

static void destroy_tape(PyObject *capsule) { free_tape(PyCapsule_GetPointer(capsule, TAPE)); }

static int fill_tape(Tape *tape, Py_buffer *extents, Py_buffer *row_bytes, PyObject *columns) {
    int64_t blocks = count_of(extents, sizeof(Extent)), width = count_of(row_bytes, 8);
    if (blocks < 0 || width < 0) return -1;
    int64_t total = PyTuple_Size(columns);
    if (!product_fits(blocks, width, total) || blocks * width != total)
        return fail("every block needs one buffer per column");
    tape->n_blocks = blocks;
    tape->n_columns = width;
    tape->extents = calloc((size_t)blocks + 1, sizeof(Extent));
    tape->row_bytes = calloc((size_t)width + 1, 8);
    tape->bases = calloc((size_t)total + 1, sizeof(char *));
    tape->views = calloc((size_t)total + 1, sizeof(Py_buffer));
    if (!tape->extents || !tape->row_bytes || !tape->bases || !tape->views) {
        PyErr_NoMemory();
        return -1;
    }
    if (blocks) memcpy(tape->extents, extents->buf, (size_t)extents->len);
    if (width) memcpy(tape->row_bytes, row_bytes->buf, (size_t)row_bytes->len);
    for (int64_t b = 0, end = 0; b < blocks; b++) {
        Extent extent = tape->extents[b];
        if (extent.first < end || extent.rows < 1 || extent.rows > MAX_ROW - extent.first)
            return fail("blocks must be in order, and must not overlap");
        end = extent.first + extent.rows;
        for (int64_t c = 0; c < width; c++) {
            Py_buffer *view = &tape->views[tape->n_views];
            PyObject *column = PyTuple_GetItem(columns, (Py_ssize_t)tape->n_views);
            if (PyObject_GetBuffer(column, view, PyBUF_SIMPLE) < 0) return -1;
            tape->n_views++;
            if (tape->row_bytes[c] < 0 || !product_fits(extent.rows, tape->row_bytes[c], view->len))
                return fail("a column is shorter than its block");
            tape->bases[c * blocks + b] = view->buf;
        }
    }
    return 0;
}

static PyObject *attach(PyObject *self, PyObject *args) {
    (void)self;
    Py_buffer extents, row_bytes;
    PyObject *columns, *capsule = NULL;
    if (!PyArg_ParseTuple(args, "y*y*O!", &extents, &row_bytes, &PyTuple_Type, &columns))
        return NULL;
    Tape *tape = calloc(1, sizeof(Tape));
    if (!tape)
        PyErr_NoMemory();
    else if (fill_tape(tape, &extents, &row_bytes, columns) < 0 ||
             !(capsule = PyCapsule_New(tape, TAPE, destroy_tape)))
        free_tape(tape);
    PyBuffer_Release(&extents);
    PyBuffer_Release(&row_bytes);
    return capsule;
}

/* ---- locate ---- */

typedef struct {
    Py_buffer table, cumulative, uniforms, positions;
    long long lo, hi, length;
    int final, by_trajectory;
    int64_t shortest, longest;
} Search;

/* Returns floor(uniform * n), for a uniform in [0, 1) and n of 1 or more. */
static int64_t below(double uniform, int64_t n) {
    int64_t value = (int64_t)(uniform * (double)n);
    return value < n ? value : n - 1;
}

static int find_positions(Search *s) {
    int64_t entries = count_of(&s->table, sizeof(Entry)), sums = count_of(&s->cumulative, 8);
    int64_t draws = count_of(&s->uniforms, 8), n = count_of(&s->positions, sizeof(Position));
    if (entries < 0 || sums < 0 || draws < 0 || n < 0) return -1;
    if (s->lo < 0 || s->lo >= s->hi || s->hi > entries || s->hi >= sums)
        return fail("the range is outside the table");
    if (n < 1 || draws != (s->by_trajectory ? 2 * n : n) || s->length < 1)
        return fail("the draw has the wrong size");
    const Entry *table = s->table.buf;
    const int64_t *cumulative = s->cumulative.buf;
    const double *uniforms = s->uniforms.buf;
    Position *out = s->positions.buf;
    int64_t base = cumulative[s->lo], top = cumulative[s->hi];
    if (base < 0 || top <= base || top > MAX_ROW) return fail("there is nothing to draw");
    for (int64_t i = 0; i < draws; i++)
        if (!(uniforms[i] >= 0 && uniforms[i] < 1)) return fail("a uniform is outside [0, 1)");

    s->shortest = INT64_MAX;
    s->longest = 0;
    enum { GROUP = 64 }; /* Searches advance together, so that their cache misses overlap. */
    for (int64_t start = 0; start < n; start += GROUP) {
        int64_t size = n - start < GROUP ? n - start : GROUP, target[GROUP], found[GROUP];
        for (int64_t i = 0; i < size; i++) {
            target[i] = base + below(uniforms[start + i], top - base);
            found[i] = s->lo;
        }
        for (int64_t span = s->hi - s->lo; span > 1; span -= span / 2)
            for (int64_t i = 0, half = span / 2; i < size; i++)
                found[i] += half & -(int64_t)(cumulative[found[i] + half] <= target[i]);
        for (int64_t i = 0; i < size; i++) {
            Entry entry = table[found[i]];
            if (entry.row < 0 || entry.row > MAX_ROW || entry.steps < 0 || entry.steps > MAX_ROW)
                return fail("a trajectory is outside the tape");
            int64_t usable = entry.steps + s->final, before = cumulative[found[i]];
            int64_t count = usable < s->length ? usable : s->length, slices = usable - count + 1;
            if (count < 1 || before < 0) return fail("a trajectory has no slice");
            int64_t t = s->by_trajectory ? below(uniforms[n + start + i], slices)
                                         : target[i] - before;
            if (t < 0 || t >= slices) return fail("a slice is outside its trajectory");
            int64_t left = entry.steps - t;
            out[start + i] = (Position){entry.row + t, count, left < count ? left : count,
                                        left <= count ? entry.flags & ENDING : 0};
            if (count < s->shortest) s->shortest = count;
            if (count > s->longest) s->longest = count;
        }
    }
    return 0;
}

static PyObject *locate(PyObject *self, PyObject *args) {
    (void)self;
    Search s;
    if (!PyArg_ParseTuple(args, "y*y*LLy*Lppw*", &s.table, &s.cumulative, &s.lo, &s.hi,
                          &s.uniforms, &s.length, &s.final, &s.by_trajectory, &s.positions))
        return NULL;
    int status = find_positions(&s);
    PyBuffer_Release(&s.table);
    PyBuffer_Release(&s.cumulative);
    PyBuffer_Release(&s.uniforms);
    PyBuffer_Release(&s.positions);
    return status < 0 ? NULL : Py_BuildValue("LL", (long long)s.shortest, (long long)s.longest);
}

/* ---- gather ---- */

/* Private copies of the arguments: once the GIL is released, another thread may change theirs. */
typedef struct {
    const Tape *tape;
    int64_t n, width, n_outputs;
    Position *positions;
    Place *places;
    Output *outputs;
    char *out;
} Batch;

/* Finds the block of a row, and checks that the tape holds it and the `rows` - 1 after it. */
static int find_place(const Tape *tape, int64_t row, int64_t rows, Place *place) {
    const Extent *extents = tape->extents;
    int64_t b = 0;
    for (int64_t span = tape->n_blocks; span > 1; span -= span / 2)
        b += (span / 2) & -(int64_t)(extents[b + span / 2].first <= row);
    *place = (Place){b, row - extents[b].first};
    if (place->offset < 0 || place->offset >= extents[b].rows) return -1;
    for (int64_t end; (end = extents[b].first + extents[b].rows) < row + rows; b++)
        if (b + 1 == tape->n_blocks || extents[b + 1].first != end) return -1;
    return 0;
}

static int check_positions(Batch *batch) {
    if (!batch->tape->n_blocks) return fail("a slice is outside the tape");
    for (int64_t i = 0; i < batch->n; i++) {
        Position p = batch->positions[i];
        if (p.count < 1 || p.count > batch->width || p.steps > p.count || p.steps < p.count - 1)
            return fail("a slice does not fit the batch");
        if (p.row < 0 || p.row > MAX_ROW ||
            find_place(batch->tape, p.row, p.steps + 1, &batch->places[i]) < 0)
            return fail("a slice is outside the tape");
    }
    return 0;
}

static int check_outputs(const Batch *batch, int64_t room) {
    static const int64_t item_bytes[] = {0, 0, 4, 1, 1, 8, 4};
    for (int64_t i = 0; i < batch->n_outputs; i++) {
        Output o = batch->outputs[i];
        if (o.kind < ROWS || o.kind > ONES) return fail("an output has an unknown kind");
        if (o.kind <= NEXT && (o.column < 0 || o.column >= batch->tape->n_columns))
            return fail("an output names no column");
        int64_t size = o.kind <= NEXT ? batch->tape->row_bytes[o.column] : item_bytes[o.kind];
        int64_t items = o.kind == NEXT || o.kind == ONES ? batch->n : batch->n * batch->width;
        if (o.offset < 0 || o.offset % ALIGNMENT || o.offset > room ||
            !product_fits(items, size, room - o.offset))
            return fail("an output is outside the buffer");
    }
    return 0;
}

/* Copies `rows` rows that begin `skip` rows after a place, going on into the next blocks. */
static inline void copy_rows(const Tape *tape, const char *const *bases, size_t size, Place at,
                             int64_t skip, int64_t rows, char *out) {
    for (at.offset += skip; rows > 0; at.block++) {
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

static void gather_column(const Batch *batch, Output output, char *out) {
    const Tape *tape = batch->tape;
    const char *const *bases = tape->bases + output.column * tape->n_blocks;
    const size_t size = (size_t)tape->row_bytes[output.column];
    const int is_next = output.kind == NEXT;
    const size_t stride = size * (size_t)(is_next ? 1 : batch->width);
    if (!size) return;
    /* Slices lie at random in memory, so ask for those that follow while this one is copied.
     * The hardware takes over within a long slice. */
    const size_t reach = stride < 2560 ? stride : 2560;
    const int64_t ahead = 1 + (int64_t)(4096 / (reach + 64));
    for (int64_t i = 0; i < batch->n; i++, out += stride) {
        if (i + ahead < batch->n) {
            Place at = batch->places[i + ahead];
            Position p = batch->positions[i + ahead];
            size_t wanted = is_next ? size : size * (size_t)p.count;
            /* As an integer, since it may point past the block; a prefetch never faults. */
            uintptr_t from = (uintptr_t)bases[at.block] +
                             (size_t)(at.offset + (is_next ? p.steps : 0)) * size;
            uintptr_t to = from + (wanted < reach ? wanted : reach);
            for (from &= ~(uintptr_t)63; from < to; from += 64) PREFETCH((const char *)from);
        }
        Position p = batch->positions[i];
        int64_t rows = is_next ? 1 : p.count;
        size_t filled = size * (size_t)rows;
        copy_rows(tape, bases, size, batch->places[i], is_next ? p.steps : 0, rows, out);
        if (filled < stride) memset(out + filled, 0, stride - filled);
    }
}

static void fill_output(const Batch *batch, Output output) {
    const int64_t n = batch->n, width = batch->width;
    const Position *positions = batch->positions;
    char *out = batch->out + output.offset;
    switch (output.kind) {
    case ROWS:
    case NEXT:
        gather_column(batch, output, out);
        break;
    case MASK:
        for (int64_t i = 0; i < n; i++) {
            float *mask = (float *)out + i * width;
            int64_t steps = positions[i].steps;
            if (i && steps == positions[i - 1].steps) {
                memcpy(mask, mask - width, (size_t)width * 4);
                continue;
            }
            for (int64_t t = 0; t < steps; t++) mask[t] = 1;
            memset(mask + steps, 0, (size_t)(width - steps) * 4);
        }
        break;
    case IS_TERMINATED:
    case IS_TRUNCATED: {
        int64_t ending = output.kind == IS_TERMINATED ? TERMINATED : TRUNCATED;
        memset(out, 0, (size_t)(n * width));
        for (int64_t i = 0; i < n; i++)
            if (positions[i].ending == ending && positions[i].steps)
                out[i * width + positions[i].steps - 1] = 1;
        break;
    }
    case KEYS:
        for (int64_t i = 0; i < n; i++) {
            uint32_t *keys = (uint32_t *)out + 2 * i * width;
            int64_t row = positions[i].row, steps = positions[i].steps;
            for (int64_t t = 0; t < steps; t++) {
                keys[2 * t] = (uint32_t)(row + t);
                keys[2 * t + 1] = (uint32_t)((row + t) >> 32);
            }
            if (steps < width) memset(keys + 2 * steps, 0, (size_t)(width - steps) * 8);
        }
        break;
    default:
        for (int64_t i = 0; i < n; i++) ((float *)out)[i] = 1;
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
    if (check_positions(batch) < 0 || check_outputs(batch, out->len - shift) < 0) return -1;
    batch->out = (char *)out->buf + shift;

    PyThreadState *thread = out->len >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    for (int64_t i = 0; i < batch->n_outputs; i++) fill_output(batch, batch->outputs[i]);
    if (thread) PyEval_RestoreThread(thread);
    return shift;
}

static PyObject *gather(PyObject *self, PyObject *args) {
    (void)self;
    PyObject *capsule;
    Py_buffer positions, outputs, out;
    long long width;
    if (!PyArg_ParseTuple(args, "Oy*Ly*w*", &capsule, &positions, &width, &outputs, &out))
        return NULL;
    Batch batch = {.tape = PyCapsule_GetPointer(capsule, TAPE), .width = width};
    int64_t shift = batch.tape ? run_gather(&batch, &positions, &outputs, &out) : -1;
    free(batch.positions);
    free(batch.outputs);
    free(batch.places);
    PyBuffer_Release(&positions);
    PyBuffer_Release(&outputs);
    PyBuffer_Release(&out);
    return shift < 0 ? NULL : PyLong_FromLongLong(shift);
}

static PyMethodDef methods[] = {
    {"attach", attach, METH_VARARGS, "See twin.attach."},
    {"locate", locate, METH_VARARGS, "See twin.locate."},
    {"gather", gather, METH_VARARGS, "See twin.gather."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "rltask.store._native", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
