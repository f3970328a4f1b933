/* The table, the insertion log, the journal and the lanes, as writing and evicting see them. */
#pragma once
#include "arguments.h"

enum { CLOSED, READY, OPEN, CUT };
enum { WRITTEN, NEEDS_ROOM, NO_EPISODE, BAD_REWARD, NOT_BLANK, NO_KEYS, MISFIT, OVER_LIMIT };

enum { MIXED = 0, NOTE_BITS = 26 };
#define NOTE_REACH (INT64_C(1) << (NOTE_BITS - 1))

typedef struct { int64_t end, state, origin, floor, episode, entry, spent; } Lane;
typedef struct {
    int64_t table_lo, table_hi, runs_lo, runs_hi;
    int64_t journal_size, next_id, clock, trajectories, steps, version, unreleased;
    int64_t notes_hi, notes_end;
} Counters;
typedef struct { int64_t id, trajectories, steps, first_id, last_id, last_seq; } Tally;

typedef struct {
    Entry *table;
    uint32_t *hints;
    Run *runs;
    int64_t *notes, *journal;
    Lane *lanes;
    Counters *c;
    Tally *epoch;
    int64_t n_entries, n_hints, n_runs, n_notes, n_journal, n_lanes;
} Tables;

static inline int open_tables(Tables *b, PyObject *tuple) {
    View v[8];
    if (PyTuple_Size(tuple) != 8) return fail("there are eight tables");
    for (int i = 0; i < 8; i++)
        if (view_of(PyTuple_GetItem(tuple, i), 1, &v[i]) < 0) return -1;
    *b = (Tables){v[0].buf, v[1].buf, v[2].buf, v[3].buf, v[4].buf, v[5].buf, v[6].buf, v[7].buf,
                  count_of(&v[0], sizeof(Entry)), 2 * count_of(&v[1], 8),
                  count_of(&v[2], sizeof(Run)), count_of(&v[3], 8), count_of(&v[4], 8),
                  count_of(&v[5], sizeof(Lane))};
    if (b->n_entries < 0 || b->n_hints < 1 || b->n_runs < 0 || b->n_notes < 0 || b->n_journal < 0 ||
        b->n_lanes < 0 || count_of(&v[6], sizeof(Counters)) != 1 ||
        count_of(&v[7], sizeof(Tally)) != 1)
        return fail("an array has the wrong size or alignment");
    const Counters *c = b->c;
    if (c->table_lo < 0 || c->table_lo > c->table_hi || c->table_hi > b->n_entries ||
        c->runs_lo < 0 || c->runs_lo > c->runs_hi || c->runs_hi > b->n_runs ||
        c->journal_size < 0 || c->journal_size > b->n_journal || !is_row(c->next_id) ||
        !is_row(c->clock) || !is_row(c->trajectories) || !is_row(c->steps) || !is_row(c->version) ||
        !is_row(c->unreleased) || !is_row(c->notes_hi) || c->notes_end > b->n_notes ||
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

/* Returns where among some entries an ID is, or -1. */
int64_t search_table(const Entry *table, int64_t start, int64_t stop, int64_t id);

/* Returns the entry with an ID, or NULL if it has left. */
static ALWAYS_INLINE Entry *find_entry(const Tables *b, int64_t id) {
    uint32_t *hint = &b->hints[id & (b->n_hints - 1)];
    int64_t at = *hint;
    if (at >= b->c->table_hi || b->table[at].id != id) {
        if ((at = search_table(b->table, b->c->table_lo, b->c->table_hi, id)) < 0) return NULL;
        *hint = (uint32_t)at;
    }
    Entry *e = b->table + at;
    return !(e->flags & GONE) && is_valid(e) ? e : NULL;
}

/* How many lanes ahead a loop over them asks for memory. */
enum { AHEAD = 12 };

/* Asks for the entry with an ID, and for the hint of one that is needed later. */
static inline void prefetch_entry(const Tables *b, int64_t id, int64_t later) {
    PREFETCH(&b->hints[later & (b->n_hints - 1)]);
    const uintptr_t entry = (uintptr_t)b->table + b->hints[id & (b->n_hints - 1)] * sizeof(Entry);
    PREFETCH((const char *)entry);
    PREFETCH((const char *)(entry + sizeof(Entry) - 1));
}

/* The caller has checked that the journal has room. */
static inline void touch(const Tables *b, const Entry *e) {
    b->journal[b->c->journal_size++] = e - b->table;
}
