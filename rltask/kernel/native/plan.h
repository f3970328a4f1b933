/* A plan: what a batch's buffer holds, and where. It is checked once, as it is made. */
#pragma once
#include "arguments.h"

#define PLAN "rltask.plan"
/* Below this, giving up the GIL beside a busy thread costs more than the copy. */
#define RELEASE_GIL_BYTES (512 * 1024)

enum { COLUMN, MASK, KEYS, IS_TERMINATED, IS_TRUNCATED, SUM, COUNT, DISCOUNT, NUMBER, STEP_DISCOUNT,
       SEGMENT, BEGINS, WEIGHT };
enum { POSITIONS, STEPS, FIRST, AFTER, NEXT_STEP, N_WINDOWS };
enum { ALIGNMENT = 64 };

typedef struct {
    int64_t kind, window, column, offset, frames, zeros, interleave, gaps; /* As in layout.py. */
    int64_t width;       /* Its rows for each position. */
    size_t size, stride; /* The bytes of one frame of a row, and those of a row of the batch. */
} Output;

/* One of a batch's arrays, or None if it has no dtype. */
typedef struct {
    PyArray_Descr *dtype;
    int64_t offset;
    int rank;
    npy_intp shape[NPY_MAXDIMS];
} Layout;

typedef struct {
    int64_t n, width, size, n_outputs, n_layouts;
    int64_t n_read; /* The first so many outputs read columns. None has a size of 0. */
    int is_shared, has_slices;
    Output *outputs;
    Layout *layouts;
    PyTypeObject *type; /* Of a batch: tuple, or a named one. */
} Plan;

static inline int reads_column(const Output *o) { return o->kind == COLUMN || o->kind == SUM; }

/* Returns a pair of a buffer, and a batch of arrays in it. That is one from the list if nothing
 * else refers to any of it, or else a new one, which takes the oldest one's place. Fresh pages cost
 * more to fault in than to fill, and new arrays more than a small draw. */
PyObject *pair_for(const Plan *plan, PyObject *spares);

/* Returns where in a buffer the offsets count from. */
static inline char *origin_of(PyObject *buffer) {
    char *bytes = PyArray_DATA((PyArrayObject *)buffer);
    return bytes + -(uintptr_t)bytes % ALIGNMENT;
}

static inline char *bytes_of(PyObject *pair) { return origin_of(PyTuple_GetItem(pair, 0)); }

/* Lets go of a pair, and returns its batch unless the status is negative. */
static inline PyObject *batch_of(PyObject *pair, int status) {
    PyObject *batch = status < 0 ? NULL : Py_NewRef(PyTuple_GetItem(pair, 1));
    Py_DECREF(pair);
    return batch;
}
