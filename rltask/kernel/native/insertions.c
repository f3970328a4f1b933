/* Reading the insertion log, and evicting its oldest steps. */
#include "tables.h"

int64_t search_table(const Entry *table, int64_t at, int64_t stop, int64_t id) {
    int64_t n = stop - at;
    for (; n > 1; n -= n / 2) at += table[at + n / 2].id <= id ? n / 2 : 0;
    return n && table[at].id == id ? at : -1;
}

static inline int check_line(const Tables *b, const Run *line) {
    return is_row(line->row) && is_row(line->count) && is_row(line->seq) &&
                   (line->id != MIXED || line->row + line->count <= b->n_notes)
               ? 0 : fail("a run is not valid");
}

/* Finds the run that begins `skip` steps into a line: a single step, if the line is mixed. Returns
 * its entry, or NULL if its steps have left. Those that are held begin another run. */
static ALWAYS_INLINE Entry *read_run(const Tables *b, const Run *line, int64_t skip, Run *run) {
    if (line->id == MIXED) {
        const int64_t note = b->notes[line->row + skip];
        Entry *e = find_entry(b, note >> NOTE_BITS);
        const int64_t ahead =
            e ? (int64_t)((uint64_t)note - (uint64_t)e->row) & (2 * NOTE_REACH - 1) : 0;
        *run = (Run){note >> NOTE_BITS, e ? e->row + ahead : 0, 1, line->seq + skip};
        return e && ahead < least(e->steps, NOTE_REACH) ? e : NULL;
    }
    Entry *e = find_entry(b, line->id);
    *run = (Run){line->id, line->row + skip, line->count - skip, line->seq + skip};
    if (!e || run->row >= e->row) return e;
    run->count = least(run->count, e->row - run->row);
    return NULL;
}

/* Writes the runs to `out`, unless that is null. Returns how many there are, or -1. */
static int64_t list_runs(const Tables *b, int64_t start, int64_t stop, int64_t steps, Run *out) {
    const Run *line = b->runs + b->c->runs_lo, *end = b->runs + b->c->runs_hi;
    for (int64_t span = end - line; span > 1; span -= span / 2)
        line += line[span / 2].seq <= start ? span / 2 : 0;
    int64_t n = 0;
    for (Run run, last = {0}; line < end && line->seq < stop && steps; line++) {
        if (check_line(b, line) < 0) return -1;
        const int64_t seqs = least(most(line->count, line->id != MIXED), stop - line->seq);
        for (int64_t at = most(start - line->seq, 0); at < seqs && steps;
             at += most(run.count, 1)) {
            if (!read_run(b, line, at, &run)) continue;
            steps -= run.count = least(run.count, least(seqs - at, steps));
            if (run.id == last.id && run.seq == last.seq + last.count) last.count += run.count;
            else last = run, n++;
            if (out && n) out[n - 1] = last;
        }
    }
    return n;
}

FUNCTION(runs) {
    Arguments a = {args, n_args, 0};
    const Tables b = next_tables(&a);
    const int64_t start = most(next_integer(&a), 0), stop = next_integer(&a),
                  steps = next_integer(&a);
    if (!a.has_failed && (!is_row(start) || !is_row(stop) || !is_row(steps)))
        a.has_failed = fail("a count is not valid");
    const int64_t n = a.has_failed ? -1 : list_runs(&b, start, stop, steps, NULL);
    PyObject *runs = n < 0 ? NULL : PyArray_SimpleNew(2, ((npy_intp[]){(npy_intp)n, 4}), NPY_INT64);
    if (runs) list_runs(&b, start, stop, steps, PyArray_DATA((PyArrayObject *)runs));
    return runs;
}

/* A flag on the entries that this eviction has taken steps from, and so put in the journal. */
enum { TAKEN = 128 };

/* Does what follows from an entry's new first row. */
static ALWAYS_INLINE void settle(const Tables *b, Entry *e, int64_t kept) {
    const int64_t row = e->floor = e->row;
    e->flags |= e->steps ? HEADLESS : GONE;
    Entry *later = e;
    for (int i = 0; later->next && i < MAX_FRAMES; i++) {
        if (!(later = find_entry(b, later->next)) || later->floor > row) break;
        later->floor = row;
        touch(b, later);
    }
    Lane *lane = &b->lanes[(uint64_t)row / LANE_ROWS];
    if (lane->episode == e->episode) lane->floor = most(lane->floor, row);
    lane->spent = lane->state == CLOSED && !e->steps && row + 1 == lane->end ? row + 1 : row - kept;
}

/* A rollout evicts many single steps of each entry, so most are settled only at the end. */
static inline int is_settled_at_once(const Entry *e) { return !e->steps || e->next; }

static ALWAYS_INLINE void take_steps(const Tables *b, Entry *e, int64_t n, int64_t kept) {
    e->row += n, e->start += n, e->steps -= n;
    if (!(e->flags & TAKEN)) touch(b, e), e->flags |= TAKEN;
    if (is_settled_at_once(e)) settle(b, e, kept);
}

/* Evicts a line's first steps. Returns whether it has taken them all, or -1. */
static ALWAYS_INLINE int take_line(const Tables *b, Run *line, int64_t max_steps, int64_t kept) {
    const Counters *c = b->c;
    if (line->id == MIXED && !line->count) return 1;
    do {
        if (line->id == MIXED && line->count > 2 * AHEAD) {
            const int64_t *notes = b->notes + line->row;
            prefetch_entry(b, notes[AHEAD] >> NOTE_BITS, notes[2 * AHEAD] >> NOTE_BITS);
        }
        Run run;
        Entry *e = read_run(b, line, 0, &run);
        if (e) {
            if (c->steps <= max_steps || e->epoch != b->epoch->id ||
                c->journal_size + MAX_FRAMES >= b->n_journal)
                return 0;
            if (run.count > e->steps ||
                (uint64_t)(e->row + e->steps) / LANE_ROWS >= (uint64_t)b->n_lanes)
                return fail("a run does not match its trajectory");
            take_steps(b, e, run.count = least(run.count, c->steps - max_steps), kept);
            count(b, -!e->steps, -run.count);
        }
        *line =
            (Run){line->id, line->row + run.count, line->count - run.count, line->seq + run.count};
    } while (line->count);
    return 1;
}

static int evict(const Tables *given, int64_t max_steps, int64_t kept) {
    if (!is_row(max_steps) || !is_row(kept)) return fail("a count is not valid");
    Counters c = *given->c; /* Copies, which the compiler knows that no entry overwrites. */
    Tally epoch = *given->epoch;
    Tables b = *given;
    b.c = &c, b.epoch = &epoch;
    int status = 1;
    for (; status > 0 && c.runs_lo < c.runs_hi; c.runs_lo += status > 0) {
        Run line = b.runs[c.runs_lo];
        status = check_line(given, &line) < 0 ? -1 : take_line(&b, &line, max_steps, kept);
        b.runs[c.runs_lo] = line;
    }
    for (int64_t i = given->c->journal_size; i < c.journal_size; i++) {
        Entry *e = b.table + b.journal[i];
        if (e->flags & TAKEN && !is_settled_at_once(e)) settle(&b, e, kept);
        e->flags &= ~TAKEN;
    }
    while (c.table_lo < c.table_hi && b.table[c.table_lo].flags & GONE) c.table_lo++;
    c.version++;
    *given->c = c, *given->epoch = epoch;
    return least(status, 0);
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
