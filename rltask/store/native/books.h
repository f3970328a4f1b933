/* The table, the arrivals, the journal and the lanes, as writing and evicting see them. */
#include "common.h"

enum { CLOSED, READY, OPEN, CUT };

typedef struct { int64_t id, row, count, stamp; } Run;
typedef struct { int64_t end, state, origin, floor, episode, entry, spent; } Lane;
typedef struct {
    int64_t table_lo, table_hi, runs_lo, runs_hi;
    int64_t journal_size, next_id, clock, trajectories, steps, version;
} Counters;
typedef struct { int64_t id, trajectories, steps, first_id, last_id, last_stamp; } Tally;

typedef struct {
    Py_buffer views[6];
    Entry *table;
    Run *runs;
    int64_t *journal;
    Lane *lanes;
    Counters *c;
    Tally *epoch;
    int64_t n_entries, n_runs, n_journal, n_lanes;
} Books;

/* Whatever this returns, call `close_books`. They must have been zeros before. */
static inline int open_books(Books *b, PyObject *tuple) {
    Py_buffer *v = b->views;
    /* Not as a nested tuple among the other arguments: Python keeps no room to clean those up. */
    if (!PyArg_ParseTuple(tuple, "w*w*w*w*w*w*", v, v + 1, v + 2, v + 3, v + 4, v + 5)) return -1;
    b->n_entries = count_of(&b->views[0], sizeof(Entry));
    b->n_runs = count_of(&b->views[1], sizeof(Run));
    b->n_journal = count_of(&b->views[2], 8);
    b->n_lanes = count_of(&b->views[3], sizeof(Lane));
    if (b->n_entries < 0 || b->n_runs < 0 || b->n_journal < 0 || b->n_lanes < 0 ||
        count_of(&b->views[4], sizeof(Counters)) != 1 || count_of(&b->views[5], sizeof(Tally)) != 1)
        return fail("an array has the wrong size or alignment");
    b->table = b->views[0].buf;
    b->runs = b->views[1].buf;
    b->journal = b->views[2].buf;
    b->lanes = b->views[3].buf;
    b->epoch = b->views[5].buf;
    const Counters *c = b->c = b->views[4].buf;
    if (c->table_lo < 0 || c->table_lo > c->table_hi || c->table_hi > b->n_entries ||
        c->runs_lo < 0 || c->runs_lo > c->runs_hi || c->runs_hi > b->n_runs ||
        c->journal_size < 0 || c->journal_size > b->n_journal || !is_row(c->next_id) ||
        !is_row(c->clock) || !is_row(c->trajectories) || !is_row(c->steps) || !is_row(c->version) ||
        !is_row(b->epoch->trajectories) || !is_row(b->epoch->steps))
        return fail("a counter is outside its array");
    return 0;
}

static inline void close_books(Books *b) {
    for (int i = 0; i < 6; i++) PyBuffer_Release(&b->views[i]);
}

static inline void count(const Books *b, int64_t trajectories, int64_t steps) {
    b->c->trajectories += trajectories;
    b->epoch->trajectories += trajectories;
    b->c->steps += steps;
    b->epoch->steps += steps;
}

/* Returns the entry with an ID, or NULL if it has left. */
static inline Entry *find_entry(const Books *b, int64_t id) {
    Entry *e = b->table + b->c->table_lo;
    int64_t n = b->c->table_hi - b->c->table_lo;
    if (!n) return NULL;
    for (; n > 1; n -= n / 2) e += e[n / 2].id <= id ? n / 2 : 0;
    return e->id == id && !(e->flags & GONE) && is_valid(e) ? e : NULL;
}

/* The caller has checked that the journal has room. */
static inline void touch(const Books *b, const Entry *e) {
    b->journal[b->c->journal_size++] = e - b->table;
}
