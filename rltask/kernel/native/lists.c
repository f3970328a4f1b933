/* Reading lists that need none of the checks of fields.as_leaf. No bytecode runs in the middle. */
#include "values.h"

enum { MAX_RANK = 8, MOST_LISTED = 1 << 24 };

/* Nested lists on their way to an array. Its items are arrays, cells or else scalars. */
typedef struct {
    npy_intp shape[2 * MAX_RANK];
    int depth, kind;
    PyObject *first;
    PyObject *cell; /* For cells, a value of the fallback's CELLS. */
    char *to;
} Listing;

static int put_array(Listing *l, PyObject *item) {
    PyArrayObject *array = (PyArrayObject *)item, *first = (PyArrayObject *)l->first;
    if (!PyArray_CheckExact(item) || PyArray_DESCR(array) != PyArray_DESCR(first) ||
        !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_SAMESHAPE(array, first))
        return 0;
    const size_t size = (size_t)PyArray_NBYTES(array);
    copy_small(l->to, PyArray_DATA(array), size);
    l->to += size;
    return 1;
}

static int put_text_or_ragged(Listing *l, PyObject *item) {
    enum { CLASS, ITEM_DTYPE, DTYPE_NAME, DATA_NAME };
    if ((PyObject *)Py_TYPE(item) != PyTuple_GetItem(l->cell, CLASS)) return 0;
    PyObject *cell = NULL, *dtype = NULL, *old;
    if (PyUnicode_CheckExact(item) || PyBytes_CheckExact(item)) cell = Py_NewRef(item);
    else if ((dtype = PyObject_GetAttr(item, PyTuple_GetItem(l->cell, DTYPE_NAME))) ==
             PyTuple_GetItem(l->cell, ITEM_DTYPE))
        cell = PyObject_GetAttr(item, PyTuple_GetItem(l->cell, DATA_NAME));
    Py_XDECREF(dtype);
    if (!cell) return PyErr_Clear(), 0;
    memcpy(&old, l->to, sizeof old);
    memcpy(l->to, &cell, sizeof cell);
    l->to += sizeof cell;
    Py_XDECREF(old);
    return 1;
}

static inline int put_scalar(Listing *l, PyObject *item) {
    Number number, *to = (Number *)l->to;
    l->to += sizeof(Number);
    if (l->kind == NPY_DOUBLE && PyFloat_CheckExact(item))
        return to->real = PyFloat_AsDouble(item), 1;
    const int given = read_scalar(&number, item);
    if (given == l->kind) return *to = number, 1;
    if (given == OTHER_KIND || given == NPY_UBYTE) return 0; /* The latter may be pixels. */
    if (given == NPY_FLOAT && l->kind == NPY_DOUBLE) return to->real = number.narrow, 1;
    return is_real(given) <= is_real(l->kind) && cast(to, l->kind, &number, given, 1, 0);
}

static int put_items(Listing *l, PyObject *value, int depth) {
    if (depth == l->depth)
        return l->cell ? put_text_or_ragged(l, value)
               : l->kind == OTHER_KIND ? put_array(l, value) : put_scalar(l, value);
    int fits = PyList_CheckExact(value) && PyList_Size(value) == l->shape[depth];
    const int are_scalars = depth + 1 == l->depth && l->kind != OTHER_KIND;
    for (Py_ssize_t i = 0; fits && i < l->shape[depth]; i++) {
        PyObject *item = PyList_GetItem(value, i);
        fits = are_scalars ? put_scalar(l, item) : put_items(l, item, depth + 1);
    }
    return fits;
}

/* Takes over a reference to the dtype. */
static PyObject *filled(Listing *l, PyObject *value, int rank, PyArray_Descr *dtype) {
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, dtype, rank, l->shape, NULL, NULL, 0, NULL);
    if (!array) return NULL;
    l->to = PyArray_DATA((PyArrayObject *)array);
    if (put_items(l, value, 0)) return array;
    Py_DECREF(array);
    return Py_NewRef(Py_None);
}

PyObject *array_of_lists(PyObject *value, PyArray_Descr *dtype, PyObject *cell) {
    Listing l = {.first = value, .cell = cell, .kind = OTHER_KIND};
    for (int64_t size = 1; PyList_CheckExact(l.first); l.first = PyList_GetItem(l.first, 0)) {
        const int64_t length = PyList_Size(l.first);
        if (l.depth == MAX_RANK || !length || !product_fits(size, length, MOST_LISTED))
            return Py_NewRef(Py_None);
        size *= l.shape[l.depth++] = length;
    }
    if (cell) return filled(&l, value, l.depth, (PyArray_Descr *)Py_NewRef((PyObject *)dtype));
    if (PyArray_CheckExact(l.first)) {
        PyArrayObject *first = (PyArrayObject *)l.first;
        if (kind_of(dtype = PyArray_DESCR(first)) == OTHER_KIND || PyArray_NDIM(first) > MAX_RANK)
            return Py_NewRef(Py_None);
        for (int d = 0; d < PyArray_NDIM(first); d++) l.shape[l.depth + d] = PyArray_DIM(first, d);
        Py_INCREF((PyObject *)dtype);
        return filled(&l, value, l.depth + PyArray_NDIM(first), dtype);
    }
    PyObject *array = Py_NewRef(Py_None);
    const int begins_real = PyFloat_CheckExact(l.first) || PyArray_IsScalar(l.first, Floating);
    for (int real = begins_real; array == Py_None && real < 2; real++) {
        Py_DECREF(array);
        l.kind = real ? NPY_DOUBLE : NPY_INT64;
        array = filled(&l, value, l.depth, PyArray_DescrFromType(l.kind));
    }
    return array;
}
