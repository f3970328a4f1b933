/* The shortcut for one whole trajectory. */
#include "shortcuts.h"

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
    const char *rewards = NULL, *gaps = NULL;
    for (int64_t c = 0; c < tape->n_columns; c++) {
        PyArrayObject *example = example_of(examples, tape, c);
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        if (!example ||
            ((roles[c] == OF_REWARD || roles[c] == OF_RETURN) && tape->row_bytes[c] != 4))
            return 0;
        if (source == Py_None) continue;
        if (!is_like(source, example, 1) ||
            PyArray_DIM((PyArrayObject *)source, 0) < steps + (roles[c] == OF_OBSERVATION))
            return 0;
        if (roles[c] == OF_REWARD) rewards = PyArray_DATA((PyArrayObject *)source);
        if (roles[c] == OF_GAP && tape->row_bytes[c] == 8)
            gaps = PyArray_DATA((PyArrayObject *)source);
    }
    if (!rewards) return 0;
    float *returns = malloc((size_t)steps * 4);
    if (!returns) {
        PyErr_NoMemory();
        return -1;
    }
    double sum = 0;
    int is_finite = 1;
    for (int64_t t = steps; t-- > 0; returns[t] = (float)sum) {
        sum = discounted(rewards + 4 * t, gamma, gaps ? gaps + 8 * t : NULL, sum);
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
    if (at < 0 || at >= b.n_lanes || !is_row(b.lanes[at].end) || !is_row(steps) ||
        !tape->is_writable || count_of(&roles, 8) != tape->n_columns ||
        PyList_Size(sources) != tape->n_columns)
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
    const int is_unfinished = keep_to(limit, b);
    return is_unfinished < 0 ? NULL : PyBool_FromLong(is_unfinished);
}
