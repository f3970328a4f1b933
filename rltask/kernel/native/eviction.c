/* Evicting the oldest steps. */
#include "tables.h"

static void take_steps(const Tables *b, Entry *e, int64_t n, int64_t kept) {
    const int64_t row = e->floor = e->row += n;
    e->start += n;
    e->steps -= n;
    e->flags |= e->steps ? HEADLESS : GONE;
    touch(b, e);
    Entry *later = e;
    for (int i = 0; i < MAX_FRAMES; i++) {
        if (!(later = find_entry(b, later->next)) || later->floor > row) break;
        later->floor = row;
        touch(b, later);
    }
    Lane *lane = &b->lanes[row / LANE_ROWS];
    if (lane->episode == e->episode) lane->floor = most(lane->floor, row);
    lane->spent = lane->state == CLOSED && !e->steps && row + 1 == lane->end ? row + 1 : row - kept;
}

static int evict(Tables *b, int64_t max_steps, int64_t kept) {
    Counters *c = b->c;
    if (!is_row(max_steps) || !is_row(kept)) return fail("a count is not valid");
    c->version++;
    while (c->steps > max_steps && c->runs_lo < c->runs_hi) {
        Run *run = &b->runs[c->runs_lo];
        Entry *e = find_entry(b, run->id);
        if (!e || !is_row(run->count) || run->count > e->steps || !is_row(run->seq) ||
            !is_row(run->row) || (e->row + e->steps) / LANE_ROWS >= b->n_lanes)
            return fail("a run does not match its trajectory");
        if (e->epoch != b->epoch->id || c->journal_size + MAX_FRAMES >= b->n_journal) break;
        const int64_t n = least(run->count, c->steps - max_steps);
        take_steps(b, e, n, kept);
        *run = (Run){run->id, run->row + n, run->count - n, run->seq + n};
        c->runs_lo += !run->count;
        count(b, -!e->steps, -n);
    }
    while (c->table_lo < c->table_hi && b->table[c->table_lo].flags & GONE) c->table_lo++;
    return 0;
}

int keep_to(PyObject *given, Tables tables) {
    if (given == Py_None) return WRITTEN;
    PyObject *first = PyTuple_GetItem(given, 0), *items[4];
    const int64_t before = tables.c->steps;
    if (!first) return -1;
    if (before <= PyLong_AsLongLong(first)) return WRITTEN;
    Arguments a = {&given, 1, !!PyErr_Occurred()}, limit = open_group(&a, items, 4);
    const int64_t max_steps = next_integer(&limit);
    const int64_t kept = next_integer(&limit);
    const View oldest = WRITTEN_TO(&limit);
    const int64_t release_at = next_integer(&limit);
    if (limit.has_failed) return -1;
    tables.epoch = oldest.buf;
    if (count_of(&oldest, sizeof(Tally)) != 1 || !is_row(tables.epoch->steps) ||
        !is_row(tables.epoch->trajectories))
        return fail("a counter is outside its array");
    if (evict(&tables, most(max_steps, before - tables.epoch->steps + 1), kept) < 0) return -1;
    tables.c->unreleased += before - tables.c->steps;
    return tables.c->steps > max_steps || tables.c->unreleased >= release_at ? OVER_LIMIT : WRITTEN;
}

FUNCTION(evict) {
    Arguments a = {args, n_args, 0};
    Tables tables = next_tables(&a);
    const int64_t max_steps = next_integer(&a), kept = next_integer(&a);
    return none_unless_failed(a.has_failed ? -1 : evict(&tables, max_steps, kept));
}
