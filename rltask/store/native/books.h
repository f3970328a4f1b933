/* The table, the arrivals, the journal and the lanes, as writing and evicting see them. */
#include "common.h"

enum { CLOSED, READY, OPEN };

typedef struct { int64_t id, row, count, stamp; } Run;
typedef struct { int64_t end, state, origin, floor, episode, entry, spent; } Lane;
typedef struct {
    int64_t done, table_lo, table_hi, runs_lo, runs_hi, journal_size, next_id, clock;
    int64_t status, env, epoch, steps, trajectories;
} Counters;

typedef struct {
    Py_buffer views[5];
    Entry *table;
    Run *runs;
    int64_t *journal;
    Lane *lanes;
    Counters *c;
    int64_t n_entries, n_runs, n_journal, n_lanes;
} Books;

#define BOOKS "(w*w*w*w*w*)"
#define BOOK_VIEWS(b) (b).views, (b).views + 1, (b).views + 2, (b).views + 3, (b).views + 4

static inline int open_books(Books *b) {
    b->n_entries = count_of(&b->views[0], sizeof(Entry));
    b->n_runs = count_of(&b->views[1], sizeof(Run));
    b->n_journal = count_of(&b->views[2], 8);
    b->n_lanes = count_of(&b->views[3], sizeof(Lane));
    if (b->n_entries < 0 || b->n_runs < 0 || b->n_journal < 0 || b->n_lanes < 0 ||
        count_of(&b->views[4], sizeof(Counters)) != 1)
        return fail("an array has the wrong size or alignment");
    b->table = b->views[0].buf;
    b->runs = b->views[1].buf;
    b->journal = b->views[2].buf;
    b->lanes = b->views[3].buf;
    const Counters *c = b->c = b->views[4].buf;
    if (c->table_lo < 0 || c->table_lo > c->table_hi || c->table_hi > b->n_entries ||
        c->runs_lo < 0 || c->runs_lo > c->runs_hi || c->runs_hi > b->n_runs ||
        c->journal_size < 0 || c->journal_size > b->n_journal || !is_row(c->next_id) ||
        !is_row(c->clock))
        return fail("a counter is outside its array");
    return 0;
}

static inline PyObject *close_books(Books *b, int status) {
    for (int i = 0; i < 5; i++) PyBuffer_Release(&b->views[i]);
    return status < 0 ? NULL : Py_NewRef(Py_None);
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
