/* What the two shortcuts share. Each takes a usual value from the caller's own objects to the
 * eviction, in one call. Any other returns None and changes nothing: Python takes the long way.
 */
#pragma once
#include "writing.h"

/* Says whether an array has rows like an example's, after `lead` axes that the caller checks. */
static inline int is_like(PyObject *value, PyArrayObject *example, int lead) {
    PyArrayObject *array = (PyArrayObject *)value;
    const int rank = PyArray_NDIM(example) - 1;
    if (!PyArray_CheckExact(value) || rank < 0 || PyArray_NDIM(array) != lead + rank ||
        !PyArray_IS_C_CONTIGUOUS(array))
        return 0;
    for (int d = 0; d < rank; d++)
        if (PyArray_DIM(array, lead + d) != PyArray_DIM(example, 1 + d)) return 0;
    return PyArray_DESCR(array) == PyArray_DESCR(example) || PyArray_EquivArrTypes(array, example);
}

/* Returns a column's example, if it agrees with the tape and holds numbers. */
static inline PyArrayObject *example_of(PyObject *examples, const Tape *tape, int64_t column) {
    if (column < 0 || column >= tape->n_columns || column >= PyTuple_Size(examples)) return NULL;
    PyArrayObject *example = (PyArrayObject *)PyTuple_GetItem(examples, (Py_ssize_t)column);
    if (!PyArray_CheckExact(example) || PyDataType_REFCHK(PyArray_DESCR(example))) return NULL;
    int64_t size = PyArray_ITEMSIZE(example);
    for (int d = 1; d < PyArray_NDIM(example); d++) size *= PyArray_DIM(example, d);
    return size == tape->row_bytes[column] ? example : NULL;
}

typedef struct { int64_t max_steps, kept; View oldest; int64_t release_at; } Limit;

static inline Limit next_limit(Arguments *a) {
    Limit limit = {-1, 0, {NULL, 0}, 0};
    if (a->left > 0 && *a->items == Py_None) next_object(a);
    else limit.max_steps = next_integer(a);
    limit.kept = next_integer(a);
    limit.oldest = WRITTEN_TO(a);
    limit.release_at = next_integer(a);
    if (!a->has_failed && count_of(&limit.oldest, sizeof(Tally)) != 1)
        a->has_failed = fail("an array has the wrong size or alignment");
    return limit;
}

/* Evicts, but leaves an epoch's last step to Python. Returns 1 if that has more to do, 0 or -1. */
static inline int keep_to(Limit limit, Books books) {
    const int64_t before = books.c->steps;
    if (limit.max_steps < 0 || before <= limit.max_steps) return 0;
    books.epoch = limit.oldest.buf;
    if (!is_row(books.epoch->steps) || !is_row(books.epoch->trajectories))
        return fail("a counter is outside its array");
    const int64_t lowest = most(limit.max_steps, before - books.epoch->steps + 1);
    const int status = evict(&books, lowest, limit.kept);
    books.c->unreleased += before - books.c->steps;
    return status < 0 ? -1
                      : books.c->steps > limit.max_steps || books.c->unreleased >= limit.release_at;
}
