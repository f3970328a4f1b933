/* Checking a plan, and making a batch's arrays as views of one buffer. */
#include "plan.h"
#include "columns.h"

enum { GIVEN = offsetof(Output, width) };

static const int64_t made_bytes[] = {0, 4, 8, 1, 1, 4, 4, 4, 4, 4, 4, 1}; /* By kind. */

static int check_output(const Plan *plan, Output *o, const int64_t *row_bytes, int64_t n_columns) {
    if (o->kind < COLUMN || o->kind > BEGINS || o->window < 0 || o->window >= N_WINDOWS)
        return fail("an output has an unknown kind");
    if (o->gaps < -1 || (reads_column(o) && (o->column < 0 || o->column >= n_columns)))
        return fail("an output names no column");
    const int64_t size = o->kind == COLUMN ? row_bytes[o->column] : made_bytes[o->kind];
    if (o->frames < 1 || o->frames > (o->kind == COLUMN || o->kind == KEYS ? MAX_FRAMES : 1) ||
        size < 0 || o->interleave < 0 || (o->interleave && size % o->interleave))
        return fail("an output has a stack that is not valid");
    o->width = o->window > STEPS || (o->kind >= SUM && o->kind <= DISCOUNT) ? 1 : plan->width;
    if (o->offset < 0 || o->offset % ALIGNMENT || o->offset > plan->size ||
        !product_fits(plan->n * o->width, size, (plan->size - o->offset) / o->frames))
        return fail("an output is outside the buffer");
    o->size = (size_t)size;
    o->stride = (size_t)(o->width * o->frames * size);
    return 0;
}

/* `given` is (shape, dtype, offset). */
static int read_layout(const Plan *plan, PyObject *given, Layout *layout) {
    PyObject *items[3];
    Arguments whole = {&given, 1, 0}, a = open_group(&whole, items, 3);
    PyObject *shape = next_of_type(&a, &PyTuple_Type), *dtype = next_object(&a);
    layout->offset = next_integer(&a);
    if (a.has_failed || PyTuple_Size(shape) > NPY_MAXDIMS || !PyArray_DescrCheck(dtype) ||
        PyDataType_REFCHK((PyArray_Descr *)dtype) || layout->offset < 0)
        return fail("a layout is not valid");
    layout->dtype = (PyArray_Descr *)Py_NewRef(dtype);
    layout->rank = (int)PyTuple_Size(shape);
    int64_t bytes = PyDataType_ELSIZE(layout->dtype);
    if (!bytes) return fail("a layout is not valid"); /* NumPy would give it a size. */
    for (int d = 0; d < layout->rank; d++) {
        if ((layout->shape[d] = PyLong_AsSsize_t(PyTuple_GetItem(shape, d))) < 0)
            return fail("a layout is not valid");
        bytes = product_fits(bytes, layout->shape[d], MAX_ROW) ? bytes * layout->shape[d] : MAX_ROW;
    }
    return bytes > plan->size - layout->offset ? fail("a layout is outside the buffer") : 0;
}

static void free_plan(Plan *plan) {
    for (int64_t i = 0; i < plan->n_layouts; i++) Py_XDECREF((PyObject *)plan->layouts[i].dtype);
    free(plan);
}

static void destroy(PyObject *capsule) { free_plan(PyCapsule_GetPointer(capsule, PLAN)); }

FUNCTION(plan) {
    Arguments a = {args, n_args, 0};
    const View row_bytes = READ(&a), outputs = READ(&a);
    PyObject *layouts = next_of_type(&a, &PyTuple_Type);
    const int64_t n = next_integer(&a), width = next_integer(&a), size = next_integer(&a);
    const int is_shared = next_integer(&a) != 0;
    if (a.has_failed) return NULL;
    const int64_t n_columns = count_of(&row_bytes, 8), n_outputs = count_of(&outputs, GIVEN);
    const int64_t n_layouts = PyTuple_Size(layouts);
    if (n_columns < 0 || n_outputs < 0) return NULL;
    if (n < 1 || width < 1 || width > INT32_MAX || !product_fits(n, width, MAX_ROW) || size < 0 ||
        size >= least(MAX_ROW, NPY_MAX_INTP - ALIGNMENT))
        return none_unless_failed(fail("the batch has the wrong size"));
    Plan *plan = calloc(1, sizeof(Plan) + (size_t)n_outputs * sizeof(Output) +
                               (size_t)n_layouts * sizeof(Layout));
    if (!plan) return PyErr_NoMemory();
    Output *own = (Output *)(plan + 1);
    *plan = (Plan){n, width, size, n_outputs, n_layouts, is_shared, own,
                   (Layout *)(own + n_outputs)};
    int status = 0;
    for (int64_t i = 0; !status && i < n_outputs; i++) {
        memcpy(own + i, (const char *)outputs.buf + i * GIVEN, GIVEN);
        status = check_output(plan, own + i, row_bytes.buf, n_columns);
    }
    for (int64_t i = 0; !status && i < n_layouts; i++) {
        PyObject *given = PyTuple_GetItem(layouts, (Py_ssize_t)i);
        if (given != Py_None) status = read_layout(plan, given, plan->layouts + i);
    }
    PyObject *capsule = status ? NULL : PyCapsule_New(plan, PLAN, destroy);
    if (!capsule) free_plan(plan);
    return capsule;
}

PyObject *buffer_for(const Plan *plan, PyObject *buffers) {
    const npy_intp size = (npy_intp)plan->size + ALIGNMENT;
    const Py_ssize_t n = PyList_Size(buffers);
    for (Py_ssize_t i = 0; i < n; i++) {
        PyObject *spare = PyList_GetItem(buffers, i);
        PyArrayObject *array = (PyArrayObject *)spare;
        if (Py_REFCNT(spare) == 1 && PyArray_CheckExact(spare) && PyArray_NDIM(array) == 1 &&
            PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA) &&
            PyArray_TYPE(array) == NPY_UINT8 && PyArray_DIM(array, 0) == size)
            return Py_NewRef(spare);
    }
    PyObject *buffer = PyArray_SimpleNew(1, &size, NPY_UINT8);
    if (buffer && (PyList_Append(buffers, buffer) < 0 || PyList_SetSlice(buffers, 0, 1, NULL) < 0))
        Py_CLEAR(buffer);
    return buffer;
}

static PyObject *array_of(const Layout *layout, PyObject *buffer) {
    if (!layout->dtype) return Py_NewRef(Py_None);
    Py_INCREF((PyObject *)layout->dtype);
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, layout->dtype, layout->rank, layout->shape, NULL,
                             bytes_of(buffer) + layout->offset, NPY_ARRAY_CARRAY, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(buffer)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *arrays_of(const Plan *plan, PyObject *buffer) {
    PyObject *arrays = PyTuple_New((Py_ssize_t)plan->n_layouts);
    for (Py_ssize_t i = 0; arrays && i < plan->n_layouts; i++) {
        PyObject *array = array_of(plan->layouts + i, buffer);
        if (array) PyTuple_SetItem(arrays, i, array);
        else Py_CLEAR(arrays);
    }
    return arrays;
}
