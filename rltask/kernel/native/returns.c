/* Returns: of an array of rewards, and of a writer's trajectories as they are drawn. */
#include "columns.h"

enum { SEGMENT = 32 };

/* Some consecutive steps: G[first] = sum + factor * G[after the last]. */
typedef struct { double sum, factor; } Stretch;

/* What is known of one trajectory. A stretch of 2 ** k segments lies in the ring at twice the
 * number of its middle. The rewards of a row never change, so it holds until it is evicted. */
typedef struct {
    int64_t id, built;  /* The stretches within the episode's first `built` segments are there. */
    int64_t end, spent; /* The steps that draws have summed since it last had another end. */
    double tail;        /* The return after its last whole segment. */
    Stretch ring[];
} Sums;

typedef struct {
    const Columns *columns;
    int64_t returns, rewards, gaps; /* Columns. -1 if there are no gaps. */
    double gamma;
    int64_t origin, end, last;      /* Its episode's first row, its end, and its whole segments. */
    Sums *sums;
    int64_t mask;                   /* Of the ring. */
} Walk;

/* Puts the steps on some rows before a stretch, and if asked writes each sum as a return. */
static inline int prepend(const Walk *w, int64_t start, int64_t stop, Stretch *later, int writes) {
    Stretch s = *later;
    const double gamma = w->gamma;
    while (stop > start) {
        const Extent *e = extent_of(w->columns, stop - 1);
        if (!e) return fail("a trajectory's rows are not held");
        char *const *bases = bases_of(w->columns, e);
        char *returns = bases[w->returns];
        const char *rewards = bases[w->rewards], *gaps = w->gaps < 0 ? NULL : bases[w->gaps];
        const int64_t first = most(start, e->first), shift = e->offset - e->first;
        for (int64_t t = stop + shift; t-- > first + shift;) {
            const char *gap = gaps ? gaps + 8 * t : NULL;
            s.sum = discounted(rewards + 4 * t, gamma, gap, s.sum);
            if (writes) memcpy(returns + 4 * t, &(float){(float)s.sum}, 4);
            else s.factor *= factor_of(gamma, gap);
        }
        stop = first;
    }
    *later = s;
    return 0;
}

static inline Stretch joined(Stretch a, Stretch b) {
    return (Stretch){add_product(a.sum, a.factor, b.sum), a.factor * b.factor};
}

static inline Stretch *stretch_at(const Walk *w, int64_t segment, int64_t size) {
    return &w->sums->ring[(2 * segment + size) & w->mask];
}

/* Adds the stretches that have become whole. A trajectory's first segment is never needed. */
static int catch_up(const Walk *w, const Entry *e) {
    Sums *sums = w->sums;
    const int64_t first = e->start / SEGMENT + 1;
    if (sums->id != e->id) *sums = (Sums){.id = e->id};
    if (sums->end == w->end) return 0;
    for (int64_t b = most(sums->built, first); b < w->last; b++) {
        const int64_t row = w->origin + b * SEGMENT;
        Stretch s = {0, 1};
        if (prepend(w, row, row + SEGMENT, &s, 0) < 0) return -1;
        for (int64_t at = b, size = 1;; at -= size, size *= 2) {
            *stretch_at(w, at, size) = s;
            if (!(at & size) || at - size < first) break;
            s = joined(*stretch_at(w, at - size, size), s);
        }
    }
    Stretch tail = {0, 1};
    if (first <= w->last && prepend(w, w->origin + w->last * SEGMENT, w->end, &tail, 0) < 0)
        return -1;
    *sums = (Sums){e->id, w->last, w->end, 0, tail.sum};
    return 0;
}

/* Returns the return at a segment's first step. */
static inline double return_at(const Walk *w, int64_t segment) {
    if (segment > w->last) return 0;
    Stretch s = {0, 1};
    for (int64_t size; segment < w->last; segment += size) {
        for (size = segment & -segment; size > w->last - segment;) size /= 2;
        s = joined(s, *stretch_at(w, segment, size));
    }
    return add_product(s.sum, s.factor, w->sums->tail);
}

static int write_returns(const Walk *w, int64_t start, int64_t stop) {
    for (int64_t next; start < stop; start = next) {
        const int64_t after = (start - w->origin) / SEGMENT + 1;
        Stretch later = {return_at(w, after), 1};
        next = least(w->origin + after * SEGMENT, w->end);
        if (prepend(w, start, next, &later, 1) < 0) return -1;
    }
    return 0;
}

/* Returns a new reference to an array with room for a trajectory's Sums, or NULL. That of a lane
 * is kept in a dict, unless that is NULL. */
static PyObject *sums_for(const Entry *e, PyObject *kept) {
    npy_intp size = 8;
    while (size < 2 * (e->steps / SEGMENT + 1)) size *= 2;
    size = (npy_intp)(sizeof(Sums) + (size_t)size * sizeof(Stretch)) / 8;
    if (!kept) return PyArray_ZEROS(1, &size, NPY_INT64, 0);
    PyObject *lane = PyLong_FromLongLong(e->row / LANE_ROWS);
    if (!lane) return NULL;
    PyObject *array = Py_XNewRef(PyDict_GetItem(kept, lane));
    if (!array || !PyArray_CheckExact(array) || PyArray_NDIM((PyArrayObject *)array) != 1 ||
        PyArray_TYPE((PyArrayObject *)array) != NPY_INT64 ||
        PyArray_DIM((PyArrayObject *)array, 0) < size) {
        Py_XDECREF(array);
        array = PyArray_ZEROS(1, &size, NPY_INT64, 0);
        if (array && PyDict_SetItem(kept, lane, array) < 0) Py_CLEAR(array);
    }
    Py_DECREF(lane);
    return array;
}

/* Writes all of a trajectory's returns once it has ended, or once that would have been cheaper. */
static int refresh_one(Walk *w, Entry *e, const Position *p, PyObject *kept) {
    if (!is_valid(e) || e->steps >= LANE_ROWS || !is_row(p->row) || !is_row(p->steps) ||
        p->row < e->row || p->row + p->steps > e->row + e->steps ||
        !extent_of(w->columns, e->row + e->steps - 1))
        return fail("a position is outside its trajectory");
    w->origin = e->row - e->start, w->end = e->row + e->steps;
    w->last = (e->start + e->steps) / SEGMENT;
    const int is_live = e->flags & LIVE && e->steps > SEGMENT;
    PyObject *array = sums_for(e, is_live ? kept : NULL);
    View view;
    int status = array ? view_of(array, 1, &view) : -1;
    if (status == 0 && (status = -(count_of(&view, 8) < 0)) == 0) {
        w->sums = view.buf;
        w->mask = (int64_t)(((size_t)view.len - sizeof(Sums)) / sizeof(Stretch)) - 1;
        status = catch_up(w, e);
    }
    if (status == 0) {
        w->sums->spent = least(w->sums->spent, e->steps) + SEGMENT + p->steps;
        const int is_all = !is_live || w->sums->spent > e->steps;
        status = is_all ? write_returns(w, e->row, w->end)
                        : write_returns(w, p->row, p->row + p->steps);
        if (is_all && status == 0) e->fresh = w->end;
    }
    Py_XDECREF(array);
    return status;
}

static int is_column(const Columns *c, int64_t column, int64_t row_bytes) {
    return column >= 0 && column < c->n_columns && c->row_bytes[column] == row_bytes;
}

FUNCTION(refresh) {
    Arguments a = {args, n_args, 0};
    Walk w = {.columns = next_columns(&a)};
    const View table = WRITTEN_TO(&a), positions = READ(&a);
    PyObject *kept = next_of_type(&a, &PyDict_Type);
    w.gamma = next_number(&a);
    w.returns = next_integer(&a);
    w.rewards = next_integer(&a);
    w.gaps = a.left > 0 ? next_integer(&a) : -1;
    if (a.has_failed) return NULL;
    const int64_t n_entries = count_of(&table, sizeof(Entry));
    const int64_t n = count_of(&positions, sizeof(Position));
    if (n_entries < 0 || n < 0) return NULL;
    if (!w.columns->is_writable || !is_column(w.columns, w.returns, 4) ||
        !is_column(w.columns, w.rewards, 4) || (w.gaps >= 0 && !is_column(w.columns, w.gaps, 8)))
        return none_unless_failed(fail("a column is not one of returns, rewards or gaps"));
    for (int64_t i = 0; i < n; i++) {
        const Position p = ((const Position *)positions.buf)[i];
        if (p.entry < 0 || !p.steps) continue;
        if (p.entry >= n_entries) return none_unless_failed(fail("an entry is outside the table"));
        Entry *e = (Entry *)table.buf + p.entry;
        if (!(e->flags & LAZY) || (uint64_t)e->fresh == (uint64_t)e->row + (uint64_t)e->steps)
            continue;
        if (refresh_one(&w, e, &p, kept) < 0) return NULL;
    }
    return Py_NewRef(Py_None);
}

FUNCTION(discount) {
    Arguments a = {args, n_args, 0};
    const View rewards = READ(&a), returns = WRITTEN_TO(&a);
    const double gamma = next_number(&a);
    const View gaps = a.left > 0 ? READ(&a) : (View){NULL, 0};
    if (a.has_failed) return NULL;
    if (rewards.len != returns.len || rewards.len % 4 ||
        (gaps.buf && gaps.len != 2 * rewards.len) ||
        ((uintptr_t)rewards.buf | (uintptr_t)returns.buf) % 4)
        return none_unless_failed(fail("an array has the wrong size or alignment"));
    double sum = 0;
    for (Py_ssize_t t = rewards.len / 4; t-- > 0;) {
        const char *gap = gaps.buf ? (const char *)gaps.buf + 8 * t : NULL;
        sum = discounted((const char *)rewards.buf + 4 * t, gamma, gap, sum);
        ((float *)returns.buf)[t] = (float)sum;
    }
    return Py_NewRef(Py_None);
}
