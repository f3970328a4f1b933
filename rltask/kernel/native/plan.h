/* A plan: what a batch's buffer holds, and where. It is checked once, as it is made. */
#pragma once
#include "arguments.h"

#define PLAN "rltask.plan"
/* Below this, giving up the GIL beside a busy thread costs more than the copy. */
#define RELEASE_GIL_BYTES (512 * 1024)

enum { COLUMN, MASK, KEYS, IS_TERMINATED, IS_TRUNCATED, SUM, COUNT, DISCOUNT, NUMBER, STEP_DISCOUNT,
       SEGMENT, BEGINS };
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
    int is_shared;
    Output *outputs;
    Layout *layouts;
} Plan;

static inline int reads_column(const Output *o) { return o->kind == COLUMN || o->kind == SUM; }

/* Returns one of a list's buffers that nothing else refers to, or else a new one, which takes the
 * oldest one's place. Fresh pages would cost more to fault in than to fill. */
PyObject *buffer_for(const Plan *plan, PyObject *buffers);

/* Returns where in such a buffer the offsets count from. */
static inline char *bytes_of(PyObject *buffer) {
    char *bytes = PyArray_DATA((PyArrayObject *)buffer);
    return bytes + -(uintptr_t)bytes % ALIGNMENT;
}

/* Returns a tuple of the batch's arrays. */
PyObject *arrays_of(const Plan *plan, PyObject *buffer);
