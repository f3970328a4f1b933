/* Making a handle on some blocks, and one on the blocks of several handles. */
#include "tape.h"

static void free_tape(Tape *tape) {
    for (int64_t i = 0; i < tape->n_views; i++) PyBuffer_Release(&tape->views[i]);
    Py_XDECREF(tape->parts);
    free(tape);
}

static void destroy_tape(PyObject *capsule) { free_tape(PyCapsule_GetPointer(capsule, TAPE)); }

/* Its arrays follow it in one allocation. The caller has as many objects as each of these says. */
static Tape *new_tape(int64_t blocks, int64_t columns, int64_t views) {
    const int64_t guides = blocks > 1 ? least(32 * blocks, 2048) : 1;
    Tape *tape =
        calloc(1, sizeof(Tape) + (size_t)(blocks + 1) * sizeof(Extent) + (size_t)columns * 8 +
                      (size_t)views * sizeof(Py_buffer) +
                      (size_t)(blocks * columns) * sizeof(char *) + (size_t)(guides + 1) * 4);
    if (!tape) return (Tape *)PyErr_NoMemory();
    *tape = (Tape){.n_blocks = blocks, .n_columns = columns, .n_guides = guides, .is_writable = 1};
    tape->extents = (Extent *)(tape + 1);
    tape->row_bytes = (int64_t *)(tape->extents + blocks + 1);
    tape->views = (Py_buffer *)(tape->row_bytes + columns);
    tape->bases = (char **)(tape->views + views);
    tape->guide = (int32_t *)(tape->bases + blocks * columns);
    return tape;
}

static void make_guide(Tape *tape) {
    const Extent *extents = tape->extents;
    const int64_t n = tape->n_blocks, rows = n ? extents[n - 1].first - extents[0].first : 0;
    while (rows >> tape->shift >= tape->n_guides) tape->shift++;
    tape->reach = 1;
    for (int64_t g = 0, b = 0; g <= tape->n_guides; g++) {
        const int64_t before = b;
        while (b + 1 < n && extents[b + 1].first - extents[0].first <= g << tape->shift) b++;
        tape->guide[g] = (int32_t)b;
        tape->reach = most(tape->reach, b - before + 1);
    }
    for (int64_t g = 0; n && g <= tape->n_guides; g++)
        tape->guide[g] = (int32_t)least(tape->guide[g], n - tape->reach);
}

static int check_extents(const Tape *tape) {
    for (int64_t b = 0, end = 0; b < tape->n_blocks; b++) {
        const Extent extent = tape->extents[b];
        if (extent.first < end || extent.rows < 1 || extent.rows > MAX_ROW - extent.first)
            return fail("blocks must be in order, and must not overlap");
        end = extent.first + extent.rows;
    }
    return 0;
}

static PyObject *finished(Tape *tape, int status) {
    PyObject *capsule = NULL;
    if (status == 0) {
        make_guide(tape);
        capsule = PyCapsule_New(tape, TAPE, destroy_tape);
    }
    if (!capsule) free_tape(tape);
    return capsule;
}

static int take_columns(Tape *tape, PyObject *columns) {
    for (int64_t b = 0; b < tape->n_blocks; b++)
        for (int64_t c = 0; c < tape->n_columns; c++) {
            Py_buffer *view = &tape->views[tape->n_views];
            PyObject *column = PyTuple_GetItem(columns, (Py_ssize_t)tape->n_views);
            if (PyObject_GetBuffer(column, view, PyBUF_SIMPLE) < 0) return -1;
            tape->n_views++;
            if (tape->row_bytes[c] < 0 ||
                !product_fits(tape->extents[b].rows, tape->row_bytes[c], view->len))
                return fail("a column is shorter than its block");
            if (view->readonly && view->len) tape->is_writable = 0;
            tape->bases[c * tape->n_blocks + b] = view->buf;
        }
    return 0;
}

FUNCTION(attach) {
    Arguments a = {args, n_args, 0};
    const View extents = READ(&a), row_bytes = READ(&a);
    PyObject *columns = next_of_type(&a, &PyTuple_Type);
    if (a.has_failed) return NULL;
    const int64_t blocks = count_of(&extents, sizeof(Extent)), width = count_of(&row_bytes, 8);
    const int64_t total = PyTuple_Size(columns);
    if (blocks < 0 || width < 0 || !product_fits(blocks, width, total) || blocks * width != total ||
        blocks > INT32_MAX)
        return none_unless_failed(fail("every block needs one buffer per column"));
    Tape *tape = new_tape(blocks, width, total);
    if (!tape) return NULL;
    if (blocks) memcpy(tape->extents, extents.buf, (size_t)extents.len);
    if (width) memcpy(tape->row_bytes, row_bytes.buf, (size_t)row_bytes.len);
    return finished(tape, check_extents(tape) < 0 ? -1 : take_columns(tape, columns));
}

static int take_parts(Tape *tape) {
    for (int64_t b = 0; b < tape->n_blocks; b++) {
        const Tape *part = PyCapsule_GetPointer(PyTuple_GetItem(tape->parts, (Py_ssize_t)b), TAPE);
        if (!part) return -1;
        if (part->n_blocks != 1 || part->n_columns != tape->n_columns ||
            memcmp(part->row_bytes, tape->row_bytes, (size_t)tape->n_columns * 8))
            return fail("each handle must be on one block, with the same columns");
        tape->extents[b] = part->extents[0];
        tape->is_writable &= part->is_writable;
        for (int64_t c = 0; c < tape->n_columns; c++)
            tape->bases[c * tape->n_blocks + b] = part->bases[c];
    }
    return check_extents(tape);
}

FUNCTION(join) {
    Arguments a = {args, n_args, 0};
    const View row_bytes = READ(&a);
    PyObject *parts = next_of_type(&a, &PyTuple_Type);
    if (a.has_failed) return NULL;
    const int64_t blocks = PyTuple_Size(parts), width = count_of(&row_bytes, 8);
    if (width < 0 || !product_fits(blocks, most(width, 1), INT32_MAX))
        return none_unless_failed(fail("there are too many blocks"));
    Tape *tape = new_tape(blocks, width, 0);
    if (!tape) return NULL;
    tape->parts = Py_NewRef(parts);
    if (width) memcpy(tape->row_bytes, row_bytes.buf, (size_t)row_bytes.len);
    return finished(tape, take_parts(tape));
}
