/* A usual step or trajectory, from the caller's own objects to the eviction, in one call.
 * Whatever is not usual returns None and changes nothing, and Python then takes the long way.
 */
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
        source->is_given = 1;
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

/* What follows a write: (max_steps or None, the frames kept, the oldest epoch's counters). */
typedef struct { int64_t max_steps, kept; View oldest; } Limit;

static inline Limit next_limit(Arguments *a) {
    Limit limit = {-1, 0, {NULL, 0}};
    if (a->left > 0 && *a->items == Py_None) next_object(a);
    else limit.max_steps = next_integer(a);
    limit.kept = next_integer(a);
    limit.oldest = WRITTEN_TO(a);
    if (!a->has_failed && count_of(&limit.oldest, sizeof(Tally)) != 1)
        a->has_failed = fail("an array has the wrong size or alignment");
    return limit;
}

/* Evicts, but leaves an epoch's last step to Python. */
static int keep_to(Limit limit, Books books) {
    const int64_t before = books.c->steps;
    if (limit.max_steps < 0 || before <= limit.max_steps) return 0;
    books.epoch = limit.oldest.buf;
    if (!is_row(books.epoch->steps) || !is_row(books.epoch->trajectories))
        return fail("a counter is outside its array");
    const int64_t lowest = most(limit.max_steps, before - books.epoch->steps + 1);
    const int status = evict(&books, lowest, limit.kept);
    books.c->unreleased += before - books.c->steps;
    return status;
}

static int match_step(Write *w, PyObject *examples, PyObject *forms, PyObject *const *values, double *reward) {
    if (PyTuple_Size(forms) != 4 || !(w->mode == STEP_OR_RESET || (w->mode == STEP && w->n == 1))) return 0;
    for (int64_t c = 0; c < w->tape->n_columns; c++)
        if (!w->tape->row_bytes[c]) return 0; /* Text and lists are written by Python. */
    for (int i = 0; i < 4; i++) /* The last two fields may be left out. */
        if (values[i] == Py_None ? i < 2 : !match(w, examples, PyTuple_GetItem(forms, i), values[i], 0))
            return 0;
    return match_reward(w, values[4], reward) && match_flags(w, values[5], &w->terminated) &&
           match_flags(w, values[6], &w->truncated);
}

FUNCTION(step) {
    Arguments a = {args, n_args, 0};
    Write w = {0};
    read_write(&w, &a);
    PyObject *items[3];
    Arguments description = open_group(&a, items, 3);
    w.roles = READ(&description);
    PyObject *examples = next_of_type(&description, &PyTuple_Type);
    PyObject *forms = next_of_type(&description, &PyTuple_Type);
    close_group(&a, &description);
    const Limit limit = next_limit(&a);
    if (a.has_failed || (a.left != 7 && fail("a step has seven values")) || open_write(&w) < 0) return NULL;
    double reward;
    const int status = match_step(&w, examples, forms, a.items, &reward) ? write_all(&w) : NEEDS_ROOM;
    free(w.sources);
    if (status != WRITTEN) return none_unless_failed(status);
    PyObject *steps = keep_to(limit, w.books) < 0 ? NULL : PyLong_FromLongLong(w.steps);
    PyObject *result = steps ? PyTuple_Pack(2, steps, w.returns) : NULL;
    Py_XDECREF(steps);
    Py_DECREF(w.returns);
    return result;
}

/* Writes `given` rows and then zeros, `rows` in all, going on into the next blocks. */
static void put_rows(const Tape *tape, int64_t column, Place at, const char *from, int64_t given,
                     int64_t rows) {
    const size_t size = (size_t)tape->row_bytes[column];
    for (; size && rows > 0; at.block++, at.offset = 0) {
        const int64_t here = least(tape->extents[at.block].rows - at.offset, rows);
        const size_t copied = (size_t)most(least(given, here), 0) * size;
        char *to = tape->bases[column * tape->n_blocks + at.block] + (size_t)at.offset * size;
        if (copied) {
            memcpy(to, from, copied);
            from += copied;
        }
        memset(to + copied, 0, (size_t)here * size - copied);
        given -= here;
        rows -= here;
    }
}

/* Returns 1 if it has copied the trajectory, 0 if that is not usual, or -1. */
static int put_trajectory(const Tape *tape, const int64_t *roles, PyObject *examples,
                          PyObject *sources, Place at, int64_t steps, double gamma) {
    const char *rewards = NULL;
    for (int64_t c = 0; c < tape->n_columns; c++) {
        PyArrayObject *example = example_of(examples, tape, c);
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        if (!example || ((roles[c] == OF_REWARD || roles[c] == OF_RETURN) && tape->row_bytes[c] != 4))
            return 0;
        if (source == Py_None) continue;
        if (!is_like(source, example, 1) ||
            PyArray_DIM((PyArrayObject *)source, 0) < steps + (roles[c] == OF_OBSERVATION))
            return 0;
        if (roles[c] == OF_REWARD) rewards = PyArray_DATA((PyArrayObject *)source);
    }
    if (!rewards) return 0;
    float *returns = malloc((size_t)steps * 4), reward;
    if (!returns) {
        PyErr_NoMemory();
        return -1;
    }
    double sum = 0;
    int is_finite = 1;
    for (int64_t t = steps; t-- > 0; returns[t] = (float)sum) {
        memcpy(&reward, rewards + 4 * t, 4);
        sum = add_product(reward, gamma, sum);
        is_finite &= sum >= -FLT_MAX && sum <= FLT_MAX;
    }
    for (int64_t c = 0; is_finite && c < tape->n_columns; c++) {
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        const char *from = source != Py_None    ? PyArray_DATA((PyArrayObject *)source)
                           : roles[c] == OF_RETURN ? (const char *)returns : NULL;
        put_rows(tape, c, at, from, from ? steps + (roles[c] == OF_OBSERVATION) : 0, steps + 1);
    }
    free(returns);
    return is_finite;
}

FUNCTION(append) {
    Arguments a = {args, n_args, 0};
    Books b = next_books(&a);
    const Tape *tape = next_tape(&a);
    const int64_t at = next_integer(&a);
    const View roles = READ(&a);
    const Limit limit = next_limit(&a);
    PyObject *examples = next_of_type(&a, &PyTuple_Type), *sources = next_of_type(&a, &PyList_Type);
    const int64_t steps = next_integer(&a), flags = next_integer(&a), start = next_integer(&a);
    const double gamma = next_number(&a);
    if (a.has_failed) return NULL;
    if (at < 0 || at >= b.n_lanes || !is_row(b.lanes[at].end) || !is_row(steps) || !tape->is_writable ||
        count_of(&roles, 8) != tape->n_columns || PyList_Size(sources) != tape->n_columns)
        return none_unless_failed(fail("a size does not match"));
    Counters *c = b.c;
    const int64_t row = b.lanes[at].end;
    Place place = {0, row, 0};
    find_blocks(tape, &place, 1);
    if (!steps || c->table_hi == b.n_entries || c->runs_hi == b.n_runs ||
        c->journal_size == b.n_journal || settle(tape, &place, steps + 1) < 0)
        Py_RETURN_NONE;
    const int status = put_trajectory(tape, roles.buf, examples, sources, place, steps, gamma);
    if (status < 1) return none_unless_failed(status);

    const int64_t id = b.epoch->last_id = c->next_id++;
    if (!b.epoch->first_id) b.epoch->first_id = id;
    b.table[c->table_hi] = (Entry){row, steps, b.epoch->id, flags, id, id, start, row, 0, 0};
    touch(&b, &b.table[c->table_hi++]);
    b.runs[c->runs_hi++] = (Run){id, row, steps, c->clock};
    b.epoch->last_stamp = (c->clock += steps) - 1;
    b.lanes[at].end += steps + 1;
    count(&b, 1, steps);
    c->version++;
    return keep_to(limit, b) < 0 ? NULL : Py_NewRef(Py_True);
}
