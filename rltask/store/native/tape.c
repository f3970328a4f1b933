/* Making a handle on a tape. */
#include "tape.h"

static void free_tape(Tape *tape) {
    for (int64_t i = 0; i < tape->n_views; i++) PyBuffer_Release(&tape->views[i]);
    free(tape->extents);
    free(tape->row_bytes);
    free(tape->bases);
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
    tape->is_writable = 1;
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
            if (view->readonly && view->len) tape->is_writable = 0;
            tape->bases[c * blocks + b] = view->buf;
        }
    }
    return 0;
}

PyObject *rltask_attach(PyObject *self, PyObject *args) {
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
