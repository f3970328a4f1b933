/* The table, the insertion log, the journal and the lanes, as writing and evicting see them. */
#pragma once
#include "arguments.h"

enum { CLOSED, READY, OPEN, CUT };
enum { WRITTEN, NEEDS_ROOM, NO_EPISODE, BAD_REWARD, NOT_BLANK, NO_KEYS, MISFIT, OVER_LIMIT };

typedef struct { int64_t end, state, origin, floor, episode, entry, spent; } Lane;
typedef struct {
    int64_t table_lo, table_hi, runs_lo, runs_hi;
    int64_t journal_size, next_id, clock, trajectories, steps, version, unreleased;
} Counters;
typedef struct { int64_t id, trajectories, steps, first_id, last_id, last_seq; } Tally;

typedef struct {
    Entry *table;
    Run *runs;
    int64_t *journal;
    Lane *lanes;
    Counters *c;
    Tally *epoch;
    int64_t n_entries, n_runs, n_journal, n_lanes;
} Tables;

static inline int open_tables(Tables *b, PyObject *tuple) {
    View v[6];
    if (PyTuple_Size(tuple) != 6) return fail("there are six tables");
    for (int i = 0; i < 6; i++)
        if (view_of(PyTuple_GetItem(tuple, i), 1, &v[i]) < 0) return -1;
    *b = (Tables){v[0].buf, v[1].buf, v[2].buf, v[3].buf, v[4].buf, v[5].buf,
                 count_of(&v[0], sizeof(Entry)), count_of(&v[1], sizeof(Run)),
                 count_of(&v[2], 8), count_of(&v[3], sizeof(Lane))};
    if (b->n_entries < 0 || b->n_runs < 0 || b->n_journal < 0 || b->n_lanes < 0 ||
        count_of(&v[4], sizeof(Counters)) != 1 || count_of(&v[5], sizeof(Tally)) != 1)
        return fail("an array has the wrong size or alignment");
    const Counters *c = b->c;
    if (c->table_lo < 0 || c->table_lo > c->table_hi || c->table_hi > b->n_entries ||
        c->runs_lo < 0 || c->runs_lo > c->runs_hi || c->runs_hi > b->n_runs ||
        c->journal_size < 0 || c->journal_size > b->n_journal || !is_row(c->next_id) ||
        !is_row(c->clock) || !is_row(c->trajectories) || !is_row(c->steps) || !is_row(c->version) ||
        !is_row(c->unreleased) ||
        !is_row(b->epoch->trajectories) || !is_row(b->epoch->steps))
        return fail("a counter is outside its array");
    return 0;
}

static inline Tables next_tables(Arguments *a) {
    Tables tables = {0};
    PyObject *tuple = next_of_type(a, &PyTuple_Type);
    if (tuple && open_tables(&tables, tuple) < 0) a->has_failed = 1;
    return tables;
}

/* Evicts down to a layout.Limit, or not at all for None. Returns WRITTEN, OVER_LIMIT or -1. */
int keep_to(PyObject *limit, Tables tables);

static inline int has_room(const Tables *b, int64_t entries, int64_t touched) {
    return b->c->table_hi + entries <= b->n_entries && b->c->runs_hi + entries <= b->n_runs &&
           b->c->journal_size + touched <= b->n_journal;
}

static inline void count(const Tables *b, int64_t trajectories, int64_t steps) {
    b->c->trajectories += trajectories;
    b->epoch->trajectories += trajectories;
    b->c->steps += steps;
    b->epoch->steps += steps;
}

/* Returns the entry with an ID, or NULL if it has left. */
static inline Entry *find_entry(const Tables *b, int64_t id) {
    Entry *e = b->table + b->c->table_lo;
    int64_t n = b->c->table_hi - b->c->table_lo;
    if (!n || id < 1) return NULL;
    /* IDs seldom have gaps, so count from either end before searching. */
    const uint64_t ahead = (uint64_t)id - (uint64_t)e->id,
                   back = (uint64_t)e[n - 1].id - (uint64_t)id;
    if (back < (uint64_t)n && e[n - 1 - (int64_t)back].id == id) e += n - 1 - (int64_t)back;
    else if (ahead < (uint64_t)n && e[ahead].id == id) e += ahead;
    else for (; n > 1; n -= n / 2) e += e[n / 2].id <= id ? n / 2 : 0;
    return e->id == id && !(e->flags & GONE) && is_valid(e) ? e : NULL;
}

/* The caller has checked that the journal has room. */
static inline void touch(const Tables *b, const Entry *e) {
    b->journal[b->c->journal_size++] = e - b->table;
}
