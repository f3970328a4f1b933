/* Joins batches, row by row. */
#include "plan.h"

typedef struct {
    PyObject *parts, *rows; /* A tuple of members, and an array of rows, for each part. */
    Layout whole;           /* The joint batch's shape. */
    int64_t rank, n;        /* How many axes a part's rows lie on, and the rows of all. */
} Joining;

static inline PyObject *member_of(const Joining *j, Py_ssize_t part, Py_ssize_t i) {
    return PyTuple_GetItem(PyTuple_GetItem(j->parts, part), i);
}

static inline PyArrayObject *rows_of(const Joining *j, Py_ssize_t part) {
    return (PyArrayObject *)PyTuple_GetItem(j->rows, part);
}

static int check(Joining *j, PyObject *shape, Py_ssize_t n_members) {
    int64_t held = 0;
    if (n_members < 0 || PyTuple_Size(j->rows) != PyTuple_Size(j->parts) || j->rank < 0 ||
        PyTuple_Size(shape) > NPY_MAXDIMS)
        return fail("the parts do not fit their rows");
    for (j->n = 1; j->whole.rank < PyTuple_Size(shape); j->whole.rank++) {
        const npy_intp size = PyLong_AsSsize_t(PyTuple_GetItem(shape, j->whole.rank));
        if (size < 1 || size > INT32_MAX / j->n) return fail("the batch has the wrong size");
        j->n *= j->whole.shape[j->whole.rank] = size;
    }
    for (Py_ssize_t part = 0; part < PyTuple_Size(j->parts); part++) {
        PyArrayObject *rows = rows_of(j, part);
        if (PyTuple_Size(PyTuple_GetItem(j->parts, part)) != n_members ||
            !PyArray_CheckExact((PyObject *)rows) || !PyArray_ISCARRAY_RO(rows) ||
            PyArray_TYPE(rows) != NPY_INT64 || PyArray_NDIM(rows) != 1)
            return fail("the parts do not fit their rows");
        held += PyArray_DIM(rows, 0);
    }
    return held == j->n ? 0 : fail("the parts do not fit their rows");
}

/* Fills in a member's layout. Returns the bytes of its rows, or -1 if its parts are not alike. */
static int64_t lay_out(const Joining *j, Py_ssize_t i, Layout *layout) {
    int64_t size = 0;
    layout->dtype = NULL;
    for (Py_ssize_t part = 0; part < PyTuple_Size(j->parts); part++) {
        PyArrayObject *array = (PyArrayObject *)member_of(j, part, i);
        if ((PyObject *)array == Py_None) continue;
        if (!PyArray_CheckExact((PyObject *)array) || !PyArray_IS_C_CONTIGUOUS(array)) return -1;
        const int own = PyArray_NDIM(array) - (int)least(j->rank, NPY_MAXDIMS + 1);
        const int rank = j->whole.rank + own;
        if (own < 0 || rank > NPY_MAXDIMS) return -1;
        npy_intp *const shape = layout->shape + j->whole.rank, *dims = PyArray_DIMS(array);
        if (!layout->dtype) {
            layout->dtype = PyArray_DESCR(array);
            layout->rank = rank;
            size = PyArray_ITEMSIZE(array);
            if (!size || PyDataType_REFCHK(layout->dtype)) return -1;
            for (int d = 0; d < j->whole.rank; d++) layout->shape[d] = j->whole.shape[d];
            for (int d = 0; d < own; d++) size *= shape[d] = dims[j->rank + d];
        }
        int64_t rows = 1;
        for (int d = 0; d < j->rank; d++) rows *= dims[d];
        if (rank != layout->rank || rows != PyArray_DIM(rows_of(j, part), 0) ||
            !PyArray_EquivTypes(layout->dtype, PyArray_DESCR(array)))
            return -1;
        for (int d = 0; d < own; d++)
            if (shape[d] != dims[j->rank + d]) return -1;
    }
    return size;
}

/* A null `from` stands for zeros. Says whether every row is one of the n. */
static ALWAYS_INLINE int spread(const char *from, const int64_t *rows, int64_t count, int64_t n,
                                size_t size, char *out) {
    for (int64_t i = 0; i < count; i++) {
        const uint64_t row = (uint64_t)rows[i];
        if (row >= (uint64_t)n) return 0;
        if (!from) memset(out + row * size, 0, size);
        else if (size == 1) out[row] = from[i];
        else copy_small(out + row * size, from + (size_t)i * size, size);
    }
    return 1;
}

static int fill(const Joining *j, Py_ssize_t i, size_t size, char *out) {
    int is_valid = 1;
    for (Py_ssize_t part = 0; part < PyTuple_Size(j->parts); part++) {
        PyObject *member = member_of(j, part, i);
        const char *from = member == Py_None ? NULL : PyArray_DATA((PyArrayObject *)member);
        const int64_t *rows = PyArray_DATA(rows_of(j, part)), k = PyArray_DIM(rows_of(j, part), 0);
        PyThreadState *thread = size * (size_t)k >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
        is_valid &= size == 1   ? spread(from, rows, k, j->n, 1, out)
                    : size == 4 ? spread(from, rows, k, j->n, 4, out)
                    : size == 8 ? spread(from, rows, k, j->n, 8, out)
                                : spread(from, rows, k, j->n, size, out);
        if (thread) PyEval_RestoreThread(thread);
    }
    return is_valid ? 0 : fail("a row is outside the batch");
}

static PyObject *joined(const Joining *j, Plan *plan, int64_t *sizes, PyObject *left,
                        PyObject *spares) {
    for (Py_ssize_t i = 0; i < plan->n_layouts; i++) {
        Layout *layout = plan->layouts + i;
        if ((sizes[i] = lay_out(j, i, layout)) < 0) {
            PyObject *index = PyLong_FromSsize_t(i);
            const int status = index ? PyList_Append(left, index) : -1;
            Py_XDECREF(index);
            if (status < 0) return NULL;
            layout->dtype = NULL;
            continue;
        }
        if (sizes[i] > (least(MAX_ROW, NPY_MAX_INTP / 2) - plan->size) / j->n)
            return PyErr_NoMemory();
        layout->offset = plan->size;
        plan->size += (sizes[i] * j->n + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    PyObject *pair = pair_for(plan, spares);
    int status = 0;
    for (Py_ssize_t i = 0; pair && !status && i < plan->n_layouts; i++)
        if (sizes[i] > 0)
            status = fill(j, i, (size_t)sizes[i], bytes_of(pair) + plan->layouts[i].offset);
    return pair ? batch_of(pair, status) : NULL;
}

FUNCTION(interleave) {
    Arguments a = {args, n_args, 0};
    Joining j = {.parts = next_of_type(&a, &PyTuple_Type)};
    j.rows = next_of_type(&a, &PyTuple_Type);
    PyObject *shape = next_of_type(&a, &PyTuple_Type);
    j.rank = next_integer(&a);
    PyObject *left = next_of_type(&a, &PyList_Type), *spares = next_of_type(&a, &PyList_Type);
    PyObject *first = a.has_failed ? NULL : PyTuple_GetItem(j.parts, 0);
    Plan plan = {.n_layouts = first ? PyTuple_Size(first) : -1, .type = &PyTuple_Type};
    if (!first || check(&j, shape, (Py_ssize_t)plan.n_layouts) < 0) return NULL;
    plan.layouts = malloc((size_t)plan.n_layouts * (sizeof(Layout) + 8) + 1);
    if (!plan.layouts) return PyErr_NoMemory();
    PyObject *arrays = joined(&j, &plan, (int64_t *)(plan.layouts + plan.n_layouts), left, spares);
    free(plan.layouts);
    return arrays;
}
