/* One write: a step, or a first observation, for each of a writer's lanes. */
#include "tables.h"
#include "values.h"

enum { CLOSE, RESET, STEP, STEP_OR_RESET };
enum { NOTHING, ENDS, BEGINS, STEPS }; /* What one environment does. */
/* The members of a layout.Step. */
enum { OBSERVATION, ACTION, DIST_INPUTS, EXTRAS, GAP, REWARD, IS_TERMINAL, IS_TRUNCATED, N_VALUES };

typedef struct {
    Tables tables;
    Values *values;
    Source rewards, terminated, truncated;
    const int64_t *own;
    double *totals, largest_reward;
    int64_t mode, n, is_float32;
    Lead lead;
    Place *places[2]; /* For each lane: of its step's row, and of the next. */
    char *deeds;
    int64_t culprit, steps; /* The lane that a status is due to, and the steps that were stored. */
    PyObject *returns;      /* Of the episodes that ended. */
} Write;

static inline int is_set(const Source *flags, int64_t i) { return flags->rows && flags->rows[i]; }

static inline double reward_of(const Write *w, int64_t i) {
    const void *rewards = w->rewards.rows;
    return w->is_float32 ? ((const float *)rewards)[i] : ((const double *)rewards)[i];
}

/* Returns 1, or 0 if a value does not fit, or -1. */
static int read_step(Write *w, PyObject *const *step) {
    Values *v = w->values;
    int fits = read_flags(&w->terminated, step[IS_TERMINAL], &w->lead), is_given[REWARD] = {0};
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
    if (fits > 0) fits = read_rewards(&w->rewards, step[REWARD], &w->lead);
    w->is_float32 = w->rewards.array && PyArray_TYPE(w->rewards.array) == NPY_FLOAT;
    return fits > 0 ? read_flags(&w->truncated, step[IS_TRUNCATED], &w->lead) : fits;
}

/* Decides what an environment does, and finds its rows. Changes nothing in the store. */
static int plan(const Write *w, int64_t i) {
    char *deed = &w->deeds[i];
    const Lane *lane = &w->tables.lanes[w->own[i]];
    const double reward = w->mode < STEP ? 0 : reward_of(w, i);
    const int is_terminated = is_set(&w->terminated, i);
    if (w->mode < STEP) {
        *deed = !is_terminated ? NOTHING : w->mode == CLOSE ? ENDS : BEGINS;
    } else if (lane->state != CLOSED) {
        if (!(reward >= -w->largest_reward && reward <= w->largest_reward)) return BAD_REWARD;
        *deed = STEPS;
    } else {
        if (w->mode == STEP || !lane->origin) return NO_EPISODE;
        if (reward != 0 || is_terminated || is_set(&w->truncated, i)) return NOT_BLANK;
        *deed = BEGINS;
    }
    if (*deed < BEGINS) return WRITTEN;
    if ((lane->end + 1) % LANE_ROWS == 0) return NO_KEYS;
    const int is_step = *deed == STEPS;
    Place *first = &w->places[0][i];
    if (settle(w->values->columns, first, 1 + is_step) < 0) return NEEDS_ROOM;
    const int goes_over =
        is_step && first->offset + 1 == w->values->columns->extents[first->extent].rows;
    w->places[1][i] = (Place){first->extent + goes_over, goes_over ? 0 : first->offset + is_step, 0};
    return WRITTEN;
}

static int copy_values(const Write *w) {
    const Values *v = w->values;
    const int64_t n = w->n;
    const char *deeds = w->deeds;
    for (int64_t c = 0; c < v->columns->n_columns; c++) {
        const int64_t role = v->roles[c], deed = role == OF_OBSERVATION ? BEGINS : STEPS;
        const size_t size = (size_t)v->columns->row_bytes[c];
        const Place *places = w->places[role == OF_OBSERVATION];
        const Source source = v->sources[c];
        if (role == OF_RETURN) continue; /* They are calculated when they are read. */
        for (int64_t i = 0; !size && i < n; i++) {
            if (deeds[i] >= deed && put_cell(v, c, places[i], source.array, i) < 0) return -1;
        }
        for (int64_t i = 0; size && i < n; i++) {
            if (deeds[i] < deed) continue;
            char *to = address_of(v->columns, c, places[i]);
            /* The lanes' rows are too many streams for the hardware to follow. */
            PREFETCH((const char *)((uintptr_t)to + size + 128));
            if (role == OF_REWARD) memcpy(to, &(float){(float)reward_of(w, i)}, 4);
            else if (source.rows) copy_small(to, source.rows + (size_t)i * size, size);
            else memset(to, source.fill, size);
        }
    }
    return 0;
}

static void record_step(const Write *w, Lane *lane, int64_t ending) {
    const Tables *b = &w->tables;
    Counters *c = b->c;
    const int64_t row = lane->end - 1;
    Entry *e = lane->state >= OPEN ? find_entry(b, lane->entry) : NULL;
    lane->floor = most(lane->floor, row - (MAX_FRAMES - 1));
    if (!e || e->epoch != b->epoch->id || lane->state == CUT) {
        lane->entry = c->next_id++;
        if (lane->state == READY) lane->episode = lane->entry;
        if (e) { /* A cut. */
            e->flags &= ~LIVE;
            e->next = lane->entry;
            touch(b, e);
        }
        if (!b->epoch->first_id) b->epoch->first_id = lane->entry;
        b->epoch->last_id = lane->entry;
        count(b, 1, 0);
        e = &b->table[c->table_hi++];
        *e = (Entry){row, 0, b->epoch->id, LAZY, lane->entry, lane->episode,
                     row - lane->origin, lane->floor, 0, 0};
    }
    e->steps++;
    e->flags = (e->flags & ~LIVE) | (ending ? ending : LIVE);
    touch(b, e);
    Run *last = c->runs_hi > c->runs_lo ? &b->runs[c->runs_hi - 1] : NULL;
    if (last && last->id == e->id && is_row(last->count) && last->seq == c->clock - last->count)
        last->count++;
    else
        b->runs[c->runs_hi++] = (Run){e->id, row, 1, c->clock};
    count(b, 0, 1);
    b->epoch->last_seq = c->clock++;
    lane->end++;
    lane->state = ending ? CLOSED : OPEN;
}

/* Lists the total returns of the episodes that this write will end, if any. Returns 0 or -1. */
static int list_returns(Write *w) {
    for (int64_t i = 0; i < w->n; i++) {
        if (w->deeds[i] != STEPS) continue;
        if (!is_set(&w->terminated, i) && !is_set(&w->truncated, i)) continue;
        if (!w->returns && !(w->returns = PyList_New(0))) return -1;
        PyObject *total = PyFloat_FromDouble(w->totals[i] + (float)reward_of(w, i));
        const int status = total ? PyList_Append(w->returns, total) : -1;
        Py_XDECREF(total);
        if (status < 0) return -1;
    }
    return 0;
}

/* Returns a status, or -1. Only WRITTEN changes the store, and sets `returns`. */
static int write_all(Write *w) {
    const Tables *b = &w->tables;
    if (!has_room(b, w->n, 2 * w->n)) return NEEDS_ROOM;
    int64_t steps = 0;
    for (int64_t i = 0; i < w->n; i++) {
        const Lane *lane = w->own[i] >= 0 && w->own[i] < b->n_lanes ? &b->lanes[w->own[i]] : NULL;
        if (!lane || !is_row(lane->end) || !is_row(lane->origin))
            return fail("a lane is not valid");
        w->places[0][i] = (Place){0, lane->end - (w->mode >= STEP && lane->state != CLOSED), 0};
    }
    find_blocks(w->values->columns, w->places[0], w->n);
    for (w->culprit = 0; w->culprit < w->n; w->culprit++) {
        int status = plan(w, w->culprit);
        if (status != WRITTEN) return status;
        steps += w->deeds[w->culprit] == STEPS;
    }
    /* Nothing reads these rows yet. Nothing can fail once the tables have begun to change. */
    if (copy_values(w) < 0 || list_returns(w) < 0) return -1;
    w->culprit = 0;
    w->steps = steps;
    for (int64_t i = 0; i < w->n; i++) {
        Lane *lane = &b->lanes[w->own[i]];
        const int64_t deed = w->deeds[i];
        double *total = w->totals + i;
        if (deed == STEPS) {
            *total += (float)reward_of(w, i);
            record_step(w, lane, is_set(&w->terminated, i)  ? TERMINATED
                                 : is_set(&w->truncated, i) ? TRUNCATED : 0);
        } else if (deed != NOTHING) {
            Entry *e = lane->state >= OPEN ? find_entry(b, lane->entry) : NULL;
            if (e) {
                e->flags = (e->flags & ~LIVE) | TRUNCATED;
                touch(b, e);
            }
            lane->state = deed == BEGINS ? READY : CLOSED;
            lane->origin = lane->floor = deed == BEGINS ? lane->end++ : 0;
            lane->episode = 0;
            *total = 0;
        }
    }
    b->c->version++;
    return WRITTEN;
}

static int attempt(Write *w, PyObject *tables, PyObject *limit, PyObject *const *step) {
    const int fits = read_step(w, step); /* It may run bytecode, so it comes first. */
    if (fits < 1) return fits < 0 ? -1 : MISFIT;
    if (tables == Py_None) return NEEDS_ROOM;
    if (open_tables(&w->tables, tables) < 0) return -1;
    Place few[3];
    w->places[0] = w->n == 1 ? few : PyMem_Malloc((size_t)w->n * (2 * sizeof(Place) + 1));
    if (!w->places[0]) return -!PyErr_NoMemory();
    w->places[1] = w->places[0] + w->n;
    w->deeds = (char *)(w->places[1] + w->n);
    const int status = write_all(w);
    if (w->n > 1) PyMem_Free(w->places[0]);
    return status == WRITTEN ? keep_to(limit, w->tables) : status;
}

FUNCTION(write) {
    Arguments a = {args, n_args, 0};
    PyObject *tables = next_object(&a), *limit = next_object(&a), *items[3], *step[N_VALUES];
    Values values;
    open_values(&values, &a);
    Write w = {.values = &values};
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
    w.lead = (Lead){is_vector, {w.n}};
    if (!a.has_failed && (w.n < 1 || count_of(&totals, 8) != w.n || (!is_vector && w.n > 1)))
        a.has_failed = fail("a size does not match");
    const int status = a.has_failed ? -1 : attempt(&w, tables, limit, step);
    close_values(&values);
    Py_XDECREF((PyObject *)w.rewards.array);
    Py_XDECREF((PyObject *)w.terminated.array);
    Py_XDECREF((PyObject *)w.truncated.array);
    if (status < 0) return Py_DecRef(w.returns), NULL;
    static PyObject *last; /* Most steps go as the one before did, and a new tuple is dear. */
    static int64_t last_steps;
    const int is_usual = status == WRITTEN && w.steps && !w.returns;
    if (is_usual && w.steps == last_steps) return Py_NewRef(last);
    PyObject *outcome = Py_BuildValue("iLLN", status, (long long)w.culprit, (long long)w.steps,
                                      w.returns ? w.returns : PyTuple_New(0));
    if (is_usual && outcome) {
        Py_XDECREF(last);
        last = Py_NewRef(outcome);
        last_steps = w.steps;
    }
    return outcome;
}
