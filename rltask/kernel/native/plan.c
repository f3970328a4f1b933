/* Checking a plan, and making a batch's arrays as views of one buffer. */
#include "plan.h"
#include "columns.h"

enum { GIVEN = offsetof(Output, width) };

static const int64_t made_bytes[] = {0, 4, 8, 1, 1, 4, 4, 4, 4, 4, 4, 1, 4}; /* By kind. */

static int check_output(const Plan *plan, Output *o, const int64_t *row_bytes, int64_t n_columns) {
    if (o->kind < COLUMN || o->kind > WEIGHT || o->window < 0 || o->window >= N_WINDOWS)
        return fail("an output has an unknown kind");
    if (o->gaps < -1 || (reads_column(o) && (o->column < 0 || o->column >= n_columns)))
        return fail("an output names no column");
    const int64_t size = o->kind == COLUMN ? row_bytes[o->column] : made_bytes[o->kind];
    if (o->frames < 1 || o->frames > (o->kind == COLUMN || o->kind == KEYS ? MAX_FRAMES : 1) ||
        size < 0 || o->interleave < 0 || (o->interleave && size % o->interleave))
        return fail("an output has a stack that is not valid");
    const int is_one = (o->kind >= SUM && o->kind <= DISCOUNT) || o->kind == WEIGHT;
    o->width = o->window > STEPS || is_one ? 1 : plan->width;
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
    Py_DECREF((PyObject *)plan->type);
    free(plan);
}

static void destroy(PyObject *capsule) { free_plan(PyCapsule_GetPointer(capsule, PLAN)); }

FUNCTION(plan) {
    Arguments a = {args, n_args, 0};
    const View row_bytes = READ(&a), outputs = READ(&a);
    PyObject *layouts = next_of_type(&a, &PyTuple_Type);
    const int64_t n = next_integer(&a), width = next_integer(&a), size = next_integer(&a);
    const int is_shared = next_integer(&a) != 0;
    PyTypeObject *type = (PyTypeObject *)next_of_type(&a, &PyType_Type);
    if (a.has_failed) return NULL;
    if (!PyType_IsSubtype(type, &PyTuple_Type))
        return none_unless_failed(fail("a batch must be a tuple"));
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
    *plan = (Plan){n, width, size, 0, n_layouts, 0, is_shared, 0, own, (Layout *)(own + n_outputs),
                   type};
    Py_INCREF((PyObject *)type);
    int status = 0;
    for (int64_t i = 0; !status && i < n_outputs; i++) {
        Output o;
        memcpy(&o, (const char *)outputs.buf + i * GIVEN, GIVEN);
        if ((status = check_output(plan, &o, row_bytes.buf, n_columns)) || !o.size) continue;
        plan->has_slices |= o.width > 1;
        const int64_t at = reads_column(&o) ? plan->n_read++ : plan->n_outputs;
        own[plan->n_outputs++] = own[at];
        own[at] = o;
    }
    for (int64_t i = 0; !status && i < n_layouts; i++) {
        PyObject *given = PyTuple_GetItem(layouts, (Py_ssize_t)i);
        if (given != Py_None) status = read_layout(plan, given, plan->layouts + i);
    }
    PyObject *capsule = status ? NULL : PyCapsule_New(plan, PLAN, destroy);
    if (!capsule) free_plan(plan);
    return capsule;
}

/* Says whether an array is still as it was made, and only its batch refers to it. */
static inline int is_untouched(PyObject *member, const Layout *layout, const char *bytes) {
    PyArrayObject *array = (PyArrayObject *)member;
    if (Py_REFCNT(member) != 1 || !PyArray_CheckExact(member) ||
        ((PyArrayObject_fields *)array)->weakreflist || PyArray_DESCR(array) != layout->dtype ||
        !PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY) || PyArray_NDIM(array) != layout->rank ||
        PyArray_BYTES(array) != bytes + layout->offset)
        return 0;
    for (int d = 0; d < layout->rank; d++)
        if (PyArray_DIM(array, d) != layout->shape[d]) return 0;
    return 1;
}

static int is_spare(const Plan *plan, PyObject *pair) {
    if (!PyTuple_CheckExact(pair) || PyTuple_Size(pair) != 2) return 0;
    PyObject *buffer = PyTuple_GetItem(pair, 0), *batch = PyTuple_GetItem(pair, 1);
    PyArrayObject *array = (PyArrayObject *)buffer;
    if (Py_REFCNT(pair) != 1 || Py_REFCNT(batch) != 1 || !Py_IS_TYPE(batch, plan->type) ||
        PyTuple_Size(batch) != plan->n_layouts || !PyArray_CheckExact(buffer) ||
        !PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA) ||
        PyArray_TYPE(array) != NPY_UINT8 || PyArray_NDIM(array) != 1 ||
        PyArray_DIM(array, 0) != plan->size + ALIGNMENT)
        return 0;
    const char *bytes = origin_of(buffer);
    Py_ssize_t holders = 1;
    for (Py_ssize_t i = 0; i < plan->n_layouts; i++) {
        if (!plan->layouts[i].dtype) continue;
        if (!is_untouched(PyTuple_GetItem(batch, i), plan->layouts + i, bytes)) return 0;
        holders++;
    }
    return Py_REFCNT(buffer) == holders;
}

static PyObject *array_of(const Layout *layout, PyObject *buffer) {
    if (!layout->dtype) return Py_NewRef(Py_None);
    char *bytes = origin_of(buffer) + layout->offset;
    Py_INCREF((PyObject *)layout->dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, layout->dtype, layout->rank,
                                           layout->shape, NULL, bytes, NPY_ARRAY_CARRAY, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(buffer)) < 0)
        Py_CLEAR(array);
    return array;
}

static PyObject *new_pair(const Plan *plan) {
    const npy_intp size = (npy_intp)plan->size + ALIGNMENT;
    PyObject *buffer = PyArray_SimpleNew(1, &size, NPY_UINT8);
    PyObject *arrays = buffer ? PyTuple_New((Py_ssize_t)plan->n_layouts) : NULL;
    for (Py_ssize_t i = 0; arrays && i < plan->n_layouts; i++) {
        PyObject *array = array_of(plan->layouts + i, buffer);
        if (array) PyTuple_SetItem(arrays, i, array);
        else Py_CLEAR(arrays);
    }
    const union { void *slot; newfunc new; } tuple = {PyType_GetSlot(&PyTuple_Type, Py_tp_new)};
    PyObject *given = arrays ? PyTuple_Pack(1, arrays) : NULL;
    PyObject *batch = given ? tuple.new(plan->type, given, NULL) : NULL;
    PyObject *pair = batch ? PyTuple_Pack(2, buffer, batch) : NULL;
    Py_XDECREF(buffer);
    Py_XDECREF(arrays);
    Py_XDECREF(given);
    Py_XDECREF(batch);
    return pair;
}

PyObject *pair_for(const Plan *plan, PyObject *spares) {
    for (Py_ssize_t i = 0, n = PyList_Size(spares); i < n; i++) {
        PyObject *pair = PyList_GetItem(spares, i);
        if (is_spare(plan, pair)) return Py_NewRef(pair);
    }
    PyObject *pair = new_pair(plan);
    if (pair && (PyList_Append(spares, pair) < 0 || PyList_SetSlice(spares, 0, 1, NULL) < 0))
        Py_CLEAR(pair);
    return pair;
}
