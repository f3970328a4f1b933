/* Reading a call's arguments. Python's own parser and the buffer protocol would take longer than
 * the writing of a step does. After a failure the readers return zeros, so check once at the end.
 */
#pragma once
#include "common.h"

typedef struct { PyObject *const *items; Py_ssize_t left; int has_failed; } Arguments;

static inline PyObject *next_object(Arguments *a) {
    if (a->has_failed) return NULL;
    if (a->left-- > 0) return *a->items++;
    PyErr_SetString(PyExc_TypeError, "an argument is missing");
    a->has_failed = 1;
    return NULL;
}

/* The bytes stay good while the object lives: nothing resizes what it passes to this extension. */
static inline int view_of(PyObject *object, int is_written, View *view) {
    const int wanted = NPY_ARRAY_C_CONTIGUOUS | (is_written ? NPY_ARRAY_WRITEABLE : 0);
    if (PyArray_CheckExact(object) && PyArray_CHKFLAGS((PyArrayObject *)object, wanted)) {
        PyArrayObject *array = (PyArrayObject *)object;
        *view = (View){PyArray_DATA(array), PyArray_ITEMSIZE(array)};
        for (int d = 0; d < PyArray_NDIM(array); d++) view->len *= PyArray_DIM(array, d);
        return 0;
    }
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) < 0) return -1;
    const int is_refused = is_written && buffer.readonly;
    *view = (View){buffer.buf, buffer.len};
    PyBuffer_Release(&buffer);
    if (is_refused) PyErr_SetString(PyExc_TypeError, "an array is read-only");
    return -is_refused;
}

static inline View next_view(Arguments *a, int is_written) {
    View view = {NULL, 0};
    PyObject *object = next_object(a);
    if (object && view_of(object, is_written, &view) < 0) a->has_failed = 1;
    return view;
}

#define READ(a) next_view(a, 0)
#define WRITTEN_TO(a) next_view(a, 1)

static inline int64_t next_integer(Arguments *a) {
    PyObject *object = next_object(a);
    long long value = object ? PyLong_AsLongLong(object) : 0;
    if (value == -1 && PyErr_Occurred()) a->has_failed = 1;
    return value;
}

static inline double next_number(Arguments *a) {
    PyObject *object = next_object(a);
    double value = object ? PyFloat_AsDouble(object) : 0;
    if (value == -1 && PyErr_Occurred()) a->has_failed = 1;
    return value;
}

static inline PyObject *next_of_type(Arguments *a, PyTypeObject *type) {
    PyObject *object = next_object(a);
    if (!object || Py_IS_TYPE(object, type)) return object;
    PyErr_SetString(PyExc_TypeError, "an argument has the wrong type");
    a->has_failed = 1;
    return NULL;
}

/* Returns what a capsule of some name points to. */
static inline void *next_handle(Arguments *a, const char *name) {
    PyObject *capsule = next_object(a);
    void *handle = capsule ? PyCapsule_GetPointer(capsule, name) : NULL;
    a->has_failed = !handle;
    return handle;
}

/* Returns a reader of the next argument's n items. Pass it to `close_group` afterwards. */
static inline Arguments open_group(Arguments *a, PyObject **items, Py_ssize_t n) {
    PyObject *tuple = next_object(a);
    if (tuple && PyTuple_Size(tuple) != n) a->has_failed = fail("a tuple has the wrong size");
    for (Py_ssize_t i = 0; !a->has_failed && i < n; i++) items[i] = PyTuple_GetItem(tuple, i);
    return (Arguments){items, n, a->has_failed};
}

static inline void close_group(Arguments *a, const Arguments *group) {
    a->has_failed = group->has_failed;
}

static inline PyObject *none_unless_failed(int status) {
    return status < 0 ? NULL : Py_NewRef(Py_None);
}
