/* Adding whole trajectories, end to end in one lane. */
#include "tables.h"
#include "values.h"

/* A layout.Whole, with a source for each column. */
typedef struct {
    Values *values;
    View epoch;
    int64_t id, episode, start, lead, steps, flags;
    Place place;
} Whole;

static inline int64_t rows_of(const Whole *t, int64_t column) {
    return t->lead + t->steps + (t->values->roles[column] == OF_OBSERVATION);
}

/* Returns 1, or 0 if a source does not fit, or -1. */
static int read_whole(Whole *t, Arguments *a) {
    PyObject *items[8];
    Arguments given = open_group(a, items, 8);
    PyObject *sources = next_of_type(&given, &PyList_Type);
    t->epoch = WRITTEN_TO(&given);
    int64_t *numbers[] = {&t->id, &t->episode, &t->start, &t->lead, &t->steps, &t->flags};
    for (int i = 0; i < 6; i++)
        if (!is_row(*numbers[i] = next_integer(&given)) && !given.has_failed)
            return fail("a count is not valid");
    if (given.has_failed) return -1;
    const Tally *epoch = t->epoch.buf;
    if (count_of(&t->epoch, sizeof(Tally)) != 1 || !is_row(epoch->steps) ||
        !is_row(epoch->trajectories))
        return fail("a counter is outside its array");
    const Lead rows_first = {1, {ANY_ROWS}};
    int fits = 1;
    for (int64_t c = 0; fits > 0 && c < t->values->columns->n_columns; c++) {
        PyObject *source = Py_XNewRef(PyList_GetItem(sources, (Py_ssize_t)c));
        fits = !source ? -1 : source == Py_None ? 1 : read_leaf(t->values, c, source, &rows_first);
        Py_XDECREF(source);
        PyArrayObject *rows = t->values->sources[c].array;
        if (fits > 0 && rows && PyArray_DIM(rows, 0) < rows_of(t, c))
            return fail("a source is shorter than its rows");
    }
    return fits;
}

/* Writes `given` rows and then zeros, up to the final state's, going on into the next blocks. */
static int put_rows(const Whole *t, int64_t column, const char *from, int64_t given) {
    const Columns *columns = t->values->columns;
    const size_t size = (size_t)columns->row_bytes[column];
    PyArrayObject *cells = t->values->sources[column].array;
    int64_t done = 0, rows = t->lead + t->steps + 1;
    for (Place at = t->place; done < rows; at.extent++, at.offset = 0) {
        const int64_t here = least(columns->extents[at.extent].rows - at.offset, rows - done);
        const size_t copied = (size_t)most(least(given - done, here), 0) * size;
        if (size) {
            char *to = address_of(columns, column, at);
            if (copied) memcpy(to, from + (size_t)done * size, copied);
            memset(to + copied, 0, (size_t)here * size - copied);
        }
        for (int64_t i = done; !size && i < done + here; i++, at.offset++)
            if (put_cell(t->values, column, at, i < given ? cells : NULL, i) < 0) return -1;
        done += here;
    }
    return 0;
}

/* Writes the returns that a trajectory lacks. Returns WRITTEN, BAD_REWARD or -1. */
static int put_returns(const Whole *t, int64_t column, double gamma) {
    const Values *v = t->values;
    const char *rewards = NULL, *gaps = NULL;
    for (int64_t c = 0; c < v->columns->n_columns; c++) {
        if (v->roles[c] == OF_REWARD) rewards = v->sources[c].rows;
        if (v->roles[c] == OF_GAP && v->columns->row_bytes[c] == 8) gaps = v->sources[c].rows;
    }
    const int64_t steps = rewards ? t->lead + t->steps : 0;
    float *returns = PyMem_Malloc((size_t)steps * 4);
    if (!returns) return -!PyErr_NoMemory();
    double sum = 0;
    int status = WRITTEN;
    for (int64_t i = steps; status == WRITTEN && i-- > 0;) {
        sum = discounted(rewards + 4 * i, gamma, gaps ? gaps + 8 * i : NULL, sum);
        if (sum >= -FLT_MAX && sum <= FLT_MAX) returns[i] = (float)sum;
        else status = BAD_REWARD;
    }
    if (status == WRITTEN) status = put_rows(t, column, (const char *)returns, steps);
    PyMem_Free(returns);
    return status;
}

/* Copies a trajectory to the rows from one on, which nothing reads yet. Returns a status, or -1. */
static int put_whole(Whole *t, int64_t row, double gamma) {
    const Values *v = t->values;
    const Extent *first = extent_of(v->columns, row), *last = first;
    while (last && last->first + last->rows <= row + t->lead + t->steps) last = extent_after(last);
    if (!last) return NEEDS_ROOM;
    t->place = (Place){first - v->columns->extents, row - first->first};
    int status = WRITTEN;
    for (int64_t c = 0; status == WRITTEN && c < v->columns->n_columns; c++) {
        const char *from = v->sources[c].rows;
        if (!from && v->roles[c] == OF_RETURN) status = put_returns(t, c, gamma);
        else status = put_rows(t, c, from, from ? rows_of(t, c) : 0);
    }
    return status;
}

static void record_whole(Tables b, Lane *lane, const Whole *t) {
    Counters *c = b.c;
    b.epoch = t->epoch.buf;
    const int64_t id = b.epoch->last_id = t->id ? t->id : c->next_id, row = lane->end + t->lead;
    c->next_id = id + 1;
    if (!b.epoch->first_id) b.epoch->first_id = id;
    b.table[c->table_hi] = (Entry){row, t->steps, b.epoch->id, t->flags, id,
                                   t->episode ? t->episode : id, t->start, lane->end, 0, 0};
    touch(&b, &b.table[c->table_hi++]);
    b.runs[c->runs_hi++] = (Run){id, row, t->steps, c->clock};
    b.epoch->last_seq = (c->clock += most(t->steps, 1)) - 1;
    lane->end = row + t->steps + 1;
    count(&b, 1, t->steps);
}

static int add_all(Tables b, Values *v, Whole *all, PyObject *wholes, int64_t at, double gamma) {
    const Py_ssize_t n = PyTuple_Size(wholes);
    if (at < 0 || at >= b.n_lanes) return fail("a lane is not valid");
    int64_t row = b.lanes[at].end;
    for (Py_ssize_t i = 0; i < n; i++) {
        PyObject *whole = PyTuple_GetItem(wholes, i);
        if (!is_row(row)) return fail("a lane is not valid");
        all[i].values = v;
        const int fits = read_whole(&all[i], &(Arguments){&whole, 1, 0});
        const int status = fits > 0 ? put_whole(&all[i], row, gamma) : fits ? -1 : MISFIT;
        clear_sources(v);
        if (status != WRITTEN) return status;
        row += all[i].lead + all[i].steps + 1;
    }
    if (!has_room(&b, n, n)) return NEEDS_ROOM;
    for (Py_ssize_t i = 0; i < n; i++) record_whole(b, &b.lanes[at], &all[i]);
    b.c->version++;
    return WRITTEN;
}

FUNCTION(append) {
    Arguments a = {args, n_args, 0};
    const Tables tables = next_tables(&a);
    PyObject *limit = next_object(&a);
    Values values;
    open_values(&values, &a);
    const int64_t lane = next_integer(&a);
    const double gamma = next_number(&a);
    PyObject *wholes = next_of_type(&a, &PyTuple_Type);
    Whole *all = a.has_failed ? NULL : PyMem_Calloc((size_t)PyTuple_Size(wholes), sizeof(Whole));
    int status = all ? add_all(tables, &values, all, wholes, lane, gamma) : -1;
    if (!all && !a.has_failed) PyErr_NoMemory();
    PyMem_Free(all);
    close_values(&values);
    if (status == WRITTEN) status = keep_to(limit, tables);
    return status < 0 ? NULL : PyLong_FromLong(status);
}
