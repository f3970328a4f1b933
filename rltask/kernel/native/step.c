/* The shortcut for a writer's step. */
#include "shortcuts.h"

static int match_scalar(PyObject *value, PyArrayObject *example, Source *source) {
    const int type = PyArray_TYPE(example), size = (int)PyArray_ITEMSIZE(example);
    source->rows = (const char *)&source->number;
    if (PyArray_NDIM(example) != 1 || !PyTypeNum_ISNUMBER(type) || !PyArray_ISNOTSWAPPED(example))
        return 0;
    if (Py_IS_TYPE(value, PyArray_DESCR(example)->typeobj)) {
        PyArray_ScalarAsCtype(value, &source->number);
        return 1;
    }
    if (PyFloat_CheckExact(value) && type == NPY_DOUBLE) {
        source->number.real[0] = PyFloat_AsDouble(value);
        return 1;
    }
    if (!PyLong_CheckExact(value) || !PyTypeNum_ISSIGNED(type) || size != 8) return 0;
    int overflows;
    source->number.integer = PyLong_AsLongLongAndOverflow(value, &overflows);
    return !overflows;
}

/* `form` is the nest that `value` must have, with a column's number for each leaf. */
static int match(Write *w, PyObject *examples, PyObject *form, PyObject *value, int depth) {
    if (PyLong_CheckExact(form)) {
        int overflows, lead = w->mode == STEP_OR_RESET;
        const int64_t column = PyLong_AsLongLongAndOverflow(form, &overflows);
        PyArrayObject *example = example_of(examples, w->tape, column);
        if (!example) return 0;
        Source *source = &w->sources[column];
        if (!is_like(value, example, lead)) return !lead && match_scalar(value, example, source);
        source->rows = PyArray_DATA((PyArrayObject *)value);
        return !lead || PyArray_DIM((PyArrayObject *)value, 0) == w->n;
    }
    if (form == Py_None || !Py_IS_TYPE(value, Py_TYPE(form)) || depth > 32) return value == form;
    PyObject *key, *part;
    if (PyDict_Check(form)) {
        for (Py_ssize_t at = 0; PyDict_Next(form, &at, &key, &part);) {
            PyObject *own = PyDict_GetItem(value, key);
            if (!own || !match(w, examples, part, own, depth + 1)) return 0;
        }
        return PyDict_Size(value) == PyDict_Size(form);
    }
    if (!PyTuple_Check(form) || PyTuple_Size(value) != PyTuple_Size(form)) return 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(form); i++)
        if (!match(w, examples, PyTuple_GetItem(form, i), PyTuple_GetItem(value, i), depth + 1))
            return 0;
    return 1;
}

static inline int match_vector(PyObject *value, int type, int64_t n, View *view) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_TYPE(array) != type || PyArray_NDIM(array) != 1 ||
        PyArray_DIM(array, 0) != n || !PyArray_ISCARRAY_RO(array))
        return 0;
    *view = (View){PyArray_DATA(array), (Py_ssize_t)n * PyArray_ITEMSIZE(array)};
    return 1;
}

static int match_reward(Write *w, PyObject *value, double *single) {
    if (w->mode == STEP_OR_RESET)
        return match_vector(value, NPY_DOUBLE, w->n, &w->rewards) ||
               match_vector(value, NPY_FLOAT, w->n, &w->rewards);
    int overflows = 0;
    w->rewards = (View){single, 8};
    if (PyFloat_Check(value)) {
        *single = PyFloat_AsDouble(value);
    } else if (PyLong_CheckExact(value)) {
        *single = (double)PyLong_AsLongLongAndOverflow(value, &overflows);
    } else if (Py_IS_TYPE(value, &PyFloatArrType_Type)) {
        float narrow;
        PyArray_ScalarAsCtype(value, &narrow);
        *single = narrow;
    } else {
        return 0;
    }
    return !overflows;
}

/* Flags of length 0 are all false. */
static int match_flags(const Write *w, PyObject *value, View *view) {
    static char set = 1;
    if (value == Py_False) return 1;
    if (w->mode == STEP_OR_RESET) return match_vector(value, NPY_BOOL, w->n, view);
    if (value == Py_True || value == PyArrayScalar_True) *view = (View){&set, 1};
    return view->len || value == PyArrayScalar_False;
}

static int match_step(Write *w, PyObject *examples, PyObject *forms, PyObject *const *values,
                      double *reward) {
    if (PyTuple_Size(forms) != 5 || !(w->mode == STEP_OR_RESET || (w->mode == STEP && w->n == 1)))
        return 0;
    for (int64_t c = 0; c < w->tape->n_columns; c++) {
        const int64_t role = ((const int64_t *)w->roles.buf)[c];
        if (!w->tape->row_bytes[c]) return 0; /* Text and lists are written by Python. */
        if (role == OF_HAS_DIST_INPUTS || role == OF_HAS_EXTRAS)
            w->sources[c].is_true = values[2 + (role == OF_HAS_EXTRAS)] != Py_None;
    }
    for (int i = 0; i < 5; i++) /* The last three fields may be left out. */
        if (values[i] == Py_None ? i < 2
                                 : !match(w, examples, PyTuple_GetItem(forms, i), values[i], 0))
            return 0;
    return match_reward(w, values[5], reward) && match_flags(w, values[6], &w->terminated) &&
           match_flags(w, values[7], &w->truncated);
}

FUNCTION(step) {
    Arguments a = {args, n_args, 0};
    Write w = {.largest_reward = 1e18}; /* Python checks the returns of larger ones. */
    read_write(&w, &a);
    PyObject *items[3];
    Arguments description = open_group(&a, items, 3);
    w.roles = READ(&description);
    PyObject *examples = next_of_type(&description, &PyTuple_Type);
    PyObject *forms = next_of_type(&description, &PyTuple_Type);
    close_group(&a, &description);
    const Limit limit = next_limit(&a);
    if (a.has_failed || (a.left != 8 && fail("a step has eight values")) || open_write(&w) < 0)
        return NULL;
    double reward;
    const int status =
        match_step(&w, examples, forms, a.items, &reward) ? write_all(&w) : NEEDS_ROOM;
    free(w.sources);
    if (status != WRITTEN) return none_unless_failed(status);
    const int is_unfinished = keep_to(limit, w.books);
    PyObject *steps = is_unfinished < 0 ? NULL : PyLong_FromLongLong(w.steps);
    PyObject *result =
        steps ? PyTuple_Pack(3, steps, w.returns, is_unfinished ? Py_True : Py_False) : NULL;
    Py_XDECREF(steps);
    Py_DECREF(w.returns);
    return result;
}
