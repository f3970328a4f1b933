/* One write: a first observation, a step or a rollout of steps, for each of a writer's lanes. */
#include "writing.h"

#include <math.h>

enum { CLOSE, RESET, STEP, STEP_OR_RESET };
enum { /* The members of a layout.Step. */
    OBSERVATION, ACTION, DIST_INPUTS, EXTRAS, GAP,
    REWARD, IS_TERMINAL, IS_TRUNCATED, RESET_OBSERVATION, MASK, TIMES, N_VALUES
};

static inline int is_set(const Source *flags, int64_t at) { return flags->rows && flags->rows[at]; }

/* Returns 1, or 0 if a value does not fit, or -1. */
static int read_step(Write *w, PyObject *const *step) {
    Values *v = w->values;
    w->has_mask = step[MASK] != Py_None;
    int fits = w->has_mask ? read_flags(&w->mask, step[MASK], &w->lead) : 1, is_given[REWARD] = {0};
    for (int i = 0; fits > 0 && i < (w->mode >= STEP ? REWARD : w->mode == RESET); i++) {
        PyObject *value = step[i];
        is_given[i] = value != Py_None && !(PyDict_CheckExact(value) && !PyDict_Size(value));
        if (is_given[i]) fits = read_nest(v, PyTuple_GetItem(v->nests, i), value, &w->lead, 0);
        else fits = i > ACTION;
    }
    if (w->mode < STEP) return fits;
    for (int64_t c = 0; c < v->columns->n_columns; c++)
        if (v->roles[c] == OF_HAS_DIST_INPUTS || v->roles[c] == OF_HAS_EXTRAS)
            v->sources[c].fill = is_given[v->roles[c] == OF_HAS_EXTRAS ? EXTRAS : DIST_INPUTS];
    if (fits > 0 && w->resets)
        fits = read_nest(w->resets, PyTuple_GetItem(v->nests, OBSERVATION), step[RESET_OBSERVATION],
                         &w->lead, 0);
    if (fits > 0) fits = read_rewards(&w->rewards, step[REWARD], &w->lead);
    w->is_float32 = w->rewards.array && PyArray_TYPE(w->rewards.array) == NPY_FLOAT;
    if (fits > 0) fits = read_flags(&w->terminated, step[IS_TERMINAL], &w->lead);
    return fits > 0 ? read_flags(&w->truncated, step[IS_TRUNCATED], &w->lead) : fits;
}

/* Decides what each environment does at each time. Returns a status, and changes no table. */
static int plan(Write *out) {
    const Write w = *out; /* A copy, which the compiler knows that no deed overwrites. */
    int64_t steps = 0, endings = 0, at = 0;
    for (int64_t t = 0; t < w.times; t++)
        for (Share *share = w.shares; share < w.shares + w.n; share++, at++) {
            const int ending = is_set(&w.terminated, at)  ? TERMINATED
                               : is_set(&w.truncated, at) ? TRUNCATED : 0;
            int deed = BEGINS;
            if (w.has_mask && !is_set(&w.mask, at)) {
                deed = 0;
            } else if (w.mode < STEP) {
                deed = w.mode == CLOSE ? CLOSES : BEGINS;
            } else if (share->is_open) {
                if (!(fabs(reward_of(&w, at)) <= w.largest_reward))
                    return out->culprit = at, BAD_REWARD;
                deed = STEPS | ending;
                steps++;
                if (ending) {
                    endings++;
                    if (w.resets) deed |= RESTARTS, share->rows++;
                    else share->is_open = 0;
                }
            } else {
                if (w.mode == STEP || !share->lane->origin) return out->culprit = at, NO_EPISODE;
                if (ending || reward_of(&w, at) != 0) return out->culprit = at, NOT_BLANK;
                share->is_open = 1;
            }
            share->rows += !!(deed & (STEPS | BEGINS));
            w.deeds[at] = (char)deed;
        }
    out->steps = steps;
    out->endings = endings;
    return WRITTEN;
}

/* Finds each lane's first row. If there is no room, the detail says how much it takes. */
static int find_room(Write *w) {
    const Tables *b = &w->tables;
    const Counters *c = b->c;
    const int64_t entries = w->n + (w->times > 1) * w->endings;
    int fits = 1;
    w->is_mixed = b->n_lanes > 1 && !((c->next_id + entries) >> (63 - NOTE_BITS));
    for (Share *share = w->shares; share < w->shares + w->n; share++) {
        const Lane *lane = share->lane;
        const int64_t end = lane->end + share->rows;
        if (share + AHEAD < w->shares + w->n)
            PREFETCH(guess_extent(w->values->columns, share[AHEAD].lane->end) + 1);
        if (!share->rows) continue;
        if (end / LANE_ROWS != lane->end / LANE_ROWS)
            return w->culprit = share - w->shares, NO_KEYS;
        w->is_mixed &= least(end - lane->origin, c->steps + share->rows) < NOTE_REACH;
        const Extent *e = share->extent =
            extent_of(w->values->columns, lane->end - (w->mode >= STEP && lane->state != CLOSED));
        while (e && e->first + e->rows < end) e = extent_after(e);
        fits &= !!e;
    }
    const int64_t notes = w->is_mixed * w->steps;
    const int64_t lines = w->is_mixed ? 1 : w->n == 1 ? entries : w->steps;
    if (fits && c->table_hi + entries <= b->n_entries && c->runs_hi + lines <= b->n_runs &&
        c->journal_size + 2 * entries + w->n <= b->n_journal &&
        (!notes || c->notes_hi + notes <= c->notes_end))
        return WRITTEN;
    const int64_t n = fits ? 0 : w->n;
    if (!(w->detail = PyArray_SimpleNew(1, &(npy_intp){(npy_intp)(3 + n)}, NPY_INT64)))
        return -1;
    int64_t *needs = PyArray_DATA((PyArrayObject *)w->detail);
    needs[0] = entries, needs[1] = lines, needs[2] = notes;
    for (int64_t i = 0; i < n; i++) needs[3 + i] = w->shares[i].rows;
    return NEEDS_ROOM;
}

static Entry *open_entry(const Tables *b, const Lane *lane) {
    return lane->state >= OPEN ? find_entry(b, lane->entry) : NULL;
}

/* Returns the entry that a lane's next step goes to, which it may begin. */
static Entry *entry_for(const Tables *b, Lane *lane) {
    Entry *e = open_entry(b, lane);
    if (e) touch(b, e);
    if (e && e->epoch == b->epoch->id && lane->state != CUT) return e;
    lane->entry = b->epoch->last_id = b->c->next_id++;
    if (lane->state == READY) lane->episode = lane->entry;
    if (e) { /* A cut. */
        e->flags &= ~LIVE;
        e->next = lane->entry;
    }
    if (!b->epoch->first_id) b->epoch->first_id = lane->entry;
    count(b, 1, 0);
    const int64_t row = lane->end - 1;
    b->hints[lane->entry & (b->n_hints - 1)] = (uint32_t)b->c->table_hi;
    e = &b->table[b->c->table_hi++];
    *e = (Entry){row, 0, b->epoch->id, LAZY | LIVE, lane->entry, lane->episode,
                 row - lane->origin, lane->floor, 0, 0};
    touch(b, e);
    return e;
}

/* Adds lines that follow one another to the log as one. */
static inline void log_line(const Tables *b, Run line) {
    Run *last = b->c->runs_hi > b->c->runs_lo ? &b->runs[b->c->runs_hi - 1] : NULL;
    if (last && last->id == line.id && is_row(last->count) && last->seq == line.seq - last->count &&
        last->row == line.row - last->count)
        last->count += line.count;
    else if (b->c->runs_hi < b->n_runs)
        b->runs[b->c->runs_hi++] = line;
}

/* Truncates a lane's episode if that is open, and may begin the next. */
static void restart(const Tables *b, Lane *lane, int begins) {
    Entry *e = open_entry(b, lane);
    if (e) {
        e->flags = (e->flags & ~LIVE) | TRUNCATED;
        touch(b, e);
    }
    lane->state = begins ? READY : CLOSED;
    lane->origin = lane->floor = begins ? lane->end++ : 0;
    lane->episode = 0;
}

/* Brings the steps into the tables, in order, and lists the returns of the episodes that end. */
static void record(const Write *given, double *returns) {
    const Write w = *given;
    const Tables *b = &given->tables;
    Counters *c = b->c;
    int64_t *notes = w.is_mixed && w.steps ? b->notes + c->notes_hi : NULL, seq = c->clock, at = 0;
    for (int64_t t = 0; t < w.times; t++)
        for (int64_t i = 0; i < w.n; i++, at++) {
            Share *share = &w.shares[i];
            Lane *lane = share->lane;
            const int deed = w.deeds[at];
            if (!t && i + 2 * AHEAD < w.n)
                prefetch_entry(b, share[AHEAD].lane->entry, share[2 * AHEAD].lane->entry);
            if (deed & STEPS) {
                lane->floor = most(lane->floor, lane->end - MAX_FRAMES);
                Entry *e = share->entry ? share->entry : (share->entry = entry_for(b, lane));
                const int64_t row = lane->end++ - 1;
                e->steps++;
                w.totals[i] += (float)reward_of(&w, at);
                if (notes)
                    *notes++ =
                        (int64_t)((uint64_t)e->id << NOTE_BITS) | (row & (2 * NOTE_REACH - 1));
                else log_line(b, (Run){e->id, row, 1, seq++});
                lane->state = OPEN;
                if (!(deed & ENDING)) continue;
                e->flags = (e->flags & ~LIVE) | (deed & ENDING);
                lane->state = CLOSED;
                share->entry = NULL;
                *returns++ = w.totals[i];
            }
            if (!(deed & (BEGINS | RESTARTS | CLOSES))) continue;
            restart(b, lane, !(deed & CLOSES));
            w.totals[i] = 0;
        }
    if (notes) log_line(b, (Run){MIXED, c->notes_hi, w.steps, seq}), c->notes_hi += w.steps;
    if (w.steps) b->epoch->last_seq = (c->clock += w.steps) - 1;
    count(b, 0, w.steps);
    c->version++;
}

/* Returns a status, or -1. Only WRITTEN changes the store. */
static int write_all(Write *w) {
    const Tables *b = &w->tables;
    for (int64_t i = 0; i < w->n; i++) {
        const int is_in_order = w->own[i] > (i ? w->own[i - 1] : -1) && w->own[i] < b->n_lanes;
        Lane *lane = is_in_order ? &b->lanes[w->own[i]] : NULL;
        /* An episode that was taken up in its middle may have begun before row 0. */
        if (!lane || !is_row(lane->end) || !is_row(most(lane->origin, 0)) ||
            lane->origin < -LANE_ROWS)
            return fail("a lane is not valid");
        w->shares[i] = (Share){.lane = lane, .is_open = lane->state != CLOSED};
    }
    int status = plan(w);
    if (status != WRITTEN || (status = find_room(w)) != WRITTEN) return status;
    if (w->endings &&
        !(w->detail = PyArray_SimpleNew(1, &(npy_intp){(npy_intp)w->endings}, NPY_DOUBLE)))
        return -1;
    if (scatter(w) < 0) return -1;
    record(w, w->detail ? PyArray_DATA((PyArrayObject *)w->detail) : NULL); /* It cannot fail. */
    return WRITTEN;
}

static int attempt(Write *w, PyObject *tables, PyObject *limit, PyObject *const *step) {
    const int fits = read_step(w, step); /* It may run bytecode, so it comes first. */
    if (fits < 1) return fits < 0 ? -1 : MISFIT;
    if (tables == Py_None) return NEEDS_ROOM;
    if (open_tables(&w->tables, tables) < 0) return -1;
    Share few[20];
    const size_t size = (size_t)w->n * (sizeof(Share) + (size_t)w->times);
    if (!(w->shares = size <= sizeof few ? few : PyMem_Malloc(size))) return -!PyErr_NoMemory();
    w->deeds = (char *)(w->shares + w->n);
    const int status = write_all(w);
    if (w->shares != few) PyMem_Free(w->shares);
    return status == WRITTEN ? keep_to(limit, w->tables) : status;
}

/* Returns a layout.Outcome, and takes over the detail. */
static PyObject *outcome_of(const Write *w, int status) {
    static PyObject *last; /* Most steps go as the one before did, and a new tuple is dear. */
    static int64_t last_steps;
    const int is_usual = status == WRITTEN && w->steps && !w->detail;
    if (is_usual && w->steps == last_steps) return Py_NewRef(last);
    PyObject *outcome = Py_BuildValue("iLLN", status, (long long)w->culprit, (long long)w->steps,
                                      w->detail ? w->detail : Py_NewRef(Py_None));
    if (is_usual && outcome) {
        Py_XDECREF(last);
        last = Py_NewRef(outcome);
        last_steps = w->steps;
    }
    return outcome;
}

FUNCTION(write) {
    Arguments a = {args, n_args, 0};
    PyObject *tables = next_object(&a), *limit = next_object(&a), *items[3], *step[N_VALUES];
    Arguments again = a;
    Values values, resets;
    open_values(&values, &a);
    Write w = {.values = &values, .times = 1};
    Arguments owned = open_group(&a, items, 3);
    const View own = READ(&owned), totals = WRITTEN_TO(&owned);
    const int is_vector = next_object(&owned) == Py_True;
    close_group(&a, &owned);
    w.mode = next_integer(&a);
    w.largest_reward = next_number(&a);
    open_group(&a, step, N_VALUES);
    w.own = own.buf;
    w.totals = totals.buf;
    w.n = a.has_failed ? 0 : count_of(&own, 8);
    if (!a.has_failed && step[TIMES] != Py_None)
        w.lead.sizes[w.lead.rank++] = w.times = PyLong_AsLongLong(step[TIMES]);
    if (is_vector) w.lead.sizes[w.lead.rank++] = w.n;
    if (!a.has_failed &&
        (w.n < 1 || count_of(&totals, 8) != w.n || (!is_vector && w.n > 1) || w.times < 1 ||
         (w.times > 1 && (w.mode < STEP || !product_fits(w.times, w.n, LANE_ROWS)))))
        a.has_failed = fail("a size does not match");
    if (!a.has_failed && step[RESET_OBSERVATION] != Py_None)
        open_values(w.resets = &resets, &again);
    const int status = a.has_failed || again.has_failed ? -1 : attempt(&w, tables, limit, step);
    close_values(&values);
    if (w.resets) close_values(&resets);
    Source *held[] = {&w.rewards, &w.terminated, &w.truncated, &w.mask};
    for (int i = 0; i < 4; i++) Py_XDECREF((PyObject *)held[i]->array);
    if (status < 0) return Py_DecRef(w.detail), NULL;
    return outcome_of(&w, status);
}
