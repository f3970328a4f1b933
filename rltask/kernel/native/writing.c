/* Writing one step of each of several environments. */
#include "writing.h"

enum { NOTHING, ENDS, BEGINS, STEPS }; /* What one environment does. */

static inline int is_set(const View *flags, int64_t i) {
    return flags->len && ((const char *)flags->buf)[i];
}

static inline double reward_of(const Write *w, int64_t i) {
    const void *rewards = w->rewards.buf;
    return w->rewards.len == 4 * w->n ? ((const float *)rewards)[i] : ((const double *)rewards)[i];
}

void read_write(Write *w, Arguments *a) {
    w->books = next_books(a);
    w->tape = next_tape(a);
    PyObject *items[2];
    Arguments owned = open_group(a, items, 2);
    w->own = READ(&owned);
    w->totals = WRITTEN_TO(&owned);
    close_group(a, &owned);
    w->mode = next_integer(a);
}

int open_write(Write *w) {
    const Books *b = &w->books;
    const int64_t n = w->n = count_of(&w->own, 8), width = w->tape->n_columns;
    if (n < 0 || count_of(&w->totals, 8) != n || count_of(&w->roles, 8) != width ||
        !w->tape->is_writable)
        return fail("a size does not match");
    for (int64_t c = 0; c < width; c++)
        if (((const int64_t *)w->roles.buf)[c] == OF_REWARD && w->tape->row_bytes[c] != 4)
            return fail("a reward is not a float32");
    for (int64_t i = 0; i < n; i++) {
        int64_t at = ((const int64_t *)w->own.buf)[i];
        if (at < 0 || at >= b->n_lanes || !is_row(b->lanes[at].end) || !is_row(b->lanes[at].origin))
            return fail("a lane is not valid");
    }
    w->sources = malloc((size_t)width * sizeof(Source) + (size_t)n * (2 * sizeof(Place) + 1) + 1);
    if (!w->sources) {
        PyErr_NoMemory();
        return -1;
    }
    memset(w->sources, 0, (size_t)width * sizeof(Source));
    w->places[0] = (Place *)(w->sources + width);
    w->places[1] = w->places[0] + n;
    w->deeds = (char *)(w->places[1] + n);
    return 0;
}

/* Decides what an environment does, and finds its rows. Changes nothing in the store. */
static int plan(const Write *w, int64_t i) {
    char *deed = &w->deeds[i];
    const Lane *lane = &w->books.lanes[((const int64_t *)w->own.buf)[i]];
    const double reward = reward_of(w, i);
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
    if (settle(w->tape, first, 1 + is_step) < 0) return NEEDS_ROOM;
    const int goes_over = is_step && first->offset + 1 == w->tape->extents[first->block].rows;
    w->places[1][i] = (Place){first->block + goes_over, goes_over ? 0 : first->offset + is_step, 0};
    return WRITTEN;
}

static void copy_values(const Write *w) {
    const Tape *tape = w->tape;
    for (int64_t c = 0; c < tape->n_columns; c++) {
        const int64_t role = ((const int64_t *)w->roles.buf)[c], r = role == OF_OBSERVATION;
        const size_t size = (size_t)tape->row_bytes[c];
        const char *source = w->sources[c].rows;
        if (role == OF_RETURN) continue; /* They are calculated when they are read. */
        for (int64_t i = 0; size && i < w->n; i++) {
            const Place at = w->places[r][i];
            if (w->deeds[i] < (r ? BEGINS : STEPS)) continue;
            char *to = tape->bases[c * tape->n_blocks + at.block] + (size_t)at.offset * size;
            /* The lanes' rows are too many streams for the hardware to follow. */
            PREFETCH((const char *)((uintptr_t)to + size + 128));
            if (role == OF_REWARD) {
                float reward = (float)reward_of(w, i);
                memcpy(to, &reward, 4);
            } else if (source) {
                copy_small(to, source + (size_t)i * size, size);
            } else {
                memset(to, w->sources[c].is_true, size);
            }
        }
    }
}

static void record_step(const Write *w, Lane *lane, int64_t ending) {
    const Books *b = &w->books;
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
    if (last && last->id == e->id && is_row(last->count) && last->stamp == c->clock - last->count)
        last->count++;
    else
        b->runs[c->runs_hi++] = (Run){e->id, row, 1, c->clock};
    count(b, 0, 1);
    b->epoch->last_stamp = c->clock++;
    lane->end++;
    lane->state = ending ? CLOSED : OPEN;
}

/* Returns the total returns of the episodes that this write will end. */
static PyObject *finished_returns(const Write *w) {
    PyObject *returns = PyList_New(0);
    for (int64_t i = 0; returns && i < w->n; i++) {
        if (w->deeds[i] != STEPS) continue;
        if (!is_set(&w->terminated, i) && !is_set(&w->truncated, i)) continue;
        PyObject *total = PyFloat_FromDouble(((double *)w->totals.buf)[i] + (float)reward_of(w, i));
        if (!total || PyList_Append(returns, total) < 0) Py_CLEAR(returns);
        Py_XDECREF(total);
    }
    return returns;
}

int write_all(Write *w) {
    const Books *b = &w->books;
    if (b->c->table_hi + w->n > b->n_entries || b->c->runs_hi + w->n > b->n_runs ||
        b->c->journal_size + 2 * w->n > b->n_journal)
        return NEEDS_ROOM;
    int64_t steps = 0;
    for (int64_t i = 0; i < w->n; i++) {
        const Lane *lane = &b->lanes[((const int64_t *)w->own.buf)[i]];
        w->places[0][i] = (Place){0, lane->end - (w->mode >= STEP && lane->state != CLOSED), 0};
    }
    find_blocks(w->tape, w->places[0], w->n);
    for (w->culprit = 0; w->culprit < w->n; w->culprit++) {
        int status = plan(w, w->culprit);
        if (status != WRITTEN) return status;
        steps += w->deeds[w->culprit] == STEPS;
    }
    /* Made first, so that nothing can fail once the store has begun to change. */
    if (!(w->returns = finished_returns(w))) return -1;
    w->culprit = 0;
    w->steps = steps;
    copy_values(w);
    for (int64_t i = 0; i < w->n; i++) {
        Lane *lane = &b->lanes[((const int64_t *)w->own.buf)[i]];
        const int64_t deed = w->deeds[i];
        double *total = (double *)w->totals.buf + i;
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

static int take_sources(Write *w, PyObject *sources) {
    const int is_single = w->rewards.len == 4 * w->n && (uintptr_t)w->rewards.buf % 4 == 0;
    if ((!is_single && count_of(&w->rewards, 8) != w->n) || w->terminated.len != w->n ||
        w->truncated.len != w->n || PyList_Size(sources) != w->tape->n_columns)
        return fail("a size does not match");
    for (int64_t c = 0; c < w->tape->n_columns; c++) {
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        View view;
        if (source == Py_None) continue;
        if (!source || view_of(source, 0, &view) < 0) return -1;
        if (!product_fits(w->n, w->tape->row_bytes[c], view.len))
            return fail("a source is shorter than its rows");
        w->sources[c] = (Source){.rows = view.buf};
    }
    return 0;
}

FUNCTION(write) {
    Arguments a = {args, n_args, 0};
    Write w = {.largest_reward = FLT_MAX};
    read_write(&w, &a);
    w.roles = READ(&a);
    PyObject *sources = next_of_type(&a, &PyList_Type);
    w.rewards = READ(&a);
    w.terminated = READ(&a);
    w.truncated = READ(&a);
    const int status =
        a.has_failed || open_write(&w) < 0 || take_sources(&w, sources) < 0 ? -1 : write_all(&w);
    free(w.sources);
    if (status < 0) return NULL;
    return Py_BuildValue("iL(LN)", status, (long long)w.culprit, (long long)w.steps,
                         w.returns ? w.returns : PyList_New(0));
}
