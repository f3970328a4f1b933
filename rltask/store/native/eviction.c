/* Evicting the oldest steps. */
#include "books.h"

static void take_steps(const Books *b, Entry *e, int64_t n, int64_t kept) {
    const int64_t row = e->floor = e->row += n;
    e->start += n;
    e->steps -= n;
    e->flags |= e->steps ? HEADLESS : GONE;
    touch(b, e);
    Entry *later = e;
    for (int i = 0; i < MAX_FRAMES && (later = find_entry(b, later->next)) && later->floor <= row; i++) {
        later->floor = row;
        touch(b, later);
    }
    Lane *lane = &b->lanes[row / LANE_ROWS];
    if (lane->episode == e->episode) lane->floor = most(lane->floor, row);
    lane->spent = lane->state == CLOSED && !e->steps && row + 1 == lane->end ? row + 1 : row - kept;
}

static int evict(Books *b, int64_t wanted, int64_t kept) {
    if (open_books(b) < 0) return -1;
    Counters *c = b->c;
    if (!is_row(wanted) || !is_row(kept)) return fail("a count is not valid");
    c->steps = c->trajectories = 0;
    for (int is_first = 1; c->steps < wanted && c->runs_lo < c->runs_hi; is_first = 0) {
        Run *run = &b->runs[c->runs_lo];
        Entry *e = find_entry(b, run->id);
        if (!e || !is_row(run->count) || run->count > e->steps || !is_row(run->stamp) ||
            !is_row(run->row) || (e->row + e->steps) / LANE_ROWS >= b->n_lanes)
            return fail("a run does not match its trajectory");
        if ((!is_first && e->epoch != c->epoch) || c->journal_size + MAX_FRAMES >= b->n_journal) break;
        const int64_t n = least(run->count, wanted - c->steps);
        take_steps(b, e, n, kept);
        *run = (Run){run->id, run->row + n, run->count - n, run->stamp + n};
        c->runs_lo += !run->count;
        c->epoch = e->epoch;
        c->steps += n;
        c->trajectories += !e->steps;
    }
    while (c->table_lo < c->table_hi && b->table[c->table_lo].flags & GONE) c->table_lo++;
    c->done = 1;
    return 0;
}

PyObject *rltask_evict(PyObject *self, PyObject *args) {
    (void)self;
    Books books;
    long long wanted, kept;
    if (!PyArg_ParseTuple(args, BOOKS "LL", BOOK_VIEWS(books), &wanted, &kept)) return NULL;
    return close_books(&books, evict(&books, wanted, kept));
}
