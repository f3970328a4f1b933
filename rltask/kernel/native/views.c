/* Making a batch's arrays, as views of its one buffer. */
#include "arguments.h"

/* `layout` is (shape, dtype, offset). */
static PyObject *view_at(PyObject *layout, PyObject *buffer, View bytes, int64_t shift) {
    npy_intp shape[NPY_MAXDIMS];
    if (!PyTuple_CheckExact(layout) || PyTuple_Size(layout) != 3)
        return none_unless_failed(fail("a layout is not valid"));
    PyObject *sizes = PyTuple_GetItem(layout, 0), *type = PyTuple_GetItem(layout, 1);
    const int64_t offset = PyLong_AsLongLong(PyTuple_GetItem(layout, 2));
    const Py_ssize_t rank = PyTuple_Size(sizes);
    if (rank < 0 || rank > NPY_MAXDIMS || !PyArray_DescrCheck(type) || offset < 0 ||
        offset > bytes.len - shift || PyDataType_REFCHK((PyArray_Descr *)type))
        return none_unless_failed(fail("a layout is not valid"));
    for (Py_ssize_t d = 0; d < rank; d++)
        if ((shape[d] = PyLong_AsSsize_t(PyTuple_GetItem(sizes, d))) < 0)
            return none_unless_failed(fail("a layout is not valid"));
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(type), (int)rank, shape,
                             NULL, (char *)bytes.buf + shift + offset, NPY_ARRAY_CARRAY, NULL);
    if (array && (PyArray_NBYTES((PyArrayObject *)array) > bytes.len - shift - offset
                      ? fail("a layout is outside the buffer")
                      : PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(buffer))) < 0)
        Py_CLEAR(array);
    return array;
}

FUNCTION(views) {
    Arguments a = {args, n_args, 0};
    PyObject *buffer = next_of_type(&a, &PyArray_Type);
    const int64_t shift = next_integer(&a);
    PyObject *layouts = next_of_type(&a, &PyTuple_Type);
    View bytes;
    if (a.has_failed || view_of(buffer, 1, &bytes) < 0) return NULL;
    if (shift < 0 || shift > bytes.len) return none_unless_failed(fail("the shift is not valid"));
    const Py_ssize_t n = PyTuple_Size(layouts);
    PyObject *arrays = PyList_New(n);
    for (Py_ssize_t i = 0; arrays && i < n; i++) {
        PyObject *layout = PyTuple_GetItem(layouts, i);
        PyObject *array =
            layout == Py_None ? Py_NewRef(Py_None) : view_at(layout, buffer, bytes, shift);
        if (array) PyList_SetItem(arrays, i, array);
        else Py_CLEAR(arrays);
    }
    return arrays;
}
