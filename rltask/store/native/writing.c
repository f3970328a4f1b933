/* Writing one step of each of several environments. */
#include "books.h"
#include "tape.h"

enum { CLOSE, RESET, STEP, STEP_OR_RESET };
enum { WRITTEN, NEEDS_ROOM, NO_EPISODE, BAD_REWARD, NOT_BLANK, NO_KEYS };
enum { OF_STEP, OF_OBSERVATION, OF_REWARD, OF_DIST_INPUTS };
enum { NOTHING, ENDS, BEGINS, STEPS }; /* What one environment does. */

typedef struct { int64_t deed, block[2], offset[2]; } Job; /* The step's row, and the next. */

typedef struct {
    const Tape *tape;
    Books books;
    Py_buffer own, totals, roles, rewards, terminated, truncated, *sources;
    int mode, has_dist;
    int64_t n, n_sources;
    Job *jobs;
} Write;

static inline double reward_of(const Write *w, int64_t i) {
    const void *rewards = w->rewards.buf;
    return w->rewards.len == 4 * w->n ? ((const float *)rewards)[i] : ((const double *)rewards)[i];
}

static int check(Write *w, PyObject *books, PyObject *sources) {
    const Tape *tape = w->tape;
    const Books *b = &w->books;
    int64_t n = w->n = count_of(&w->own, 8), width = tape->n_columns;
    if (n < 0 || open_books(&w->books, books) < 0) return -1;
    const int is_single = w->rewards.len == 4 * n && (uintptr_t)w->rewards.buf % 4 == 0;
    if ((!is_single && count_of(&w->rewards, 8) != n) || count_of(&w->totals, 8) != n ||
        w->terminated.len != n || w->truncated.len != n ||
        count_of(&w->roles, 8) != width || PyList_Size(sources) != width || !tape->is_writable)
        return fail("a size does not match");
    w->sources = calloc((size_t)width + 1, sizeof(Py_buffer));
    w->jobs = calloc((size_t)n + 1, sizeof(Job));
    if (!w->sources || !w->jobs) {
        PyErr_NoMemory();
        return -1;
    }
    for (int64_t c = 0; c < width; c++) {
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        if (!source) return -1;
        if (source != Py_None && PyObject_GetBuffer(source, &w->sources[c], PyBUF_SIMPLE) < 0)
            return -1;
        w->n_sources++;
        w->has_dist |= source != Py_None && ((const int64_t *)w->roles.buf)[c] == OF_DIST_INPUTS;
        if ((source != Py_None && !product_fits(n, tape->row_bytes[c], w->sources[c].len)) ||
            (((const int64_t *)w->roles.buf)[c] == OF_REWARD && tape->row_bytes[c] != 4))
            return fail("a source is shorter than its rows");
    }
    for (int64_t i = 0; i < n; i++) {
        int64_t at = ((const int64_t *)w->own.buf)[i];
        if (at < 0 || at >= b->n_lanes || !is_row(b->lanes[at].end) || !is_row(b->lanes[at].origin))
            return fail("a lane is not valid");
    }
    return 0;
}

/* Decides what an environment does, and finds its rows. Changes nothing in the store. */
static int plan(const Write *w, int64_t i, Job *job) {
    const Lane *lane = &w->books.lanes[((const int64_t *)w->own.buf)[i]];
    const double reward = reward_of(w, i);
    const int is_terminated = ((const char *)w->terminated.buf)[i] != 0;
    if (w->mode == CLOSE || w->mode == RESET) {
        job->deed = !is_terminated ? NOTHING : w->mode == CLOSE ? ENDS : BEGINS;
    } else if (lane->state != CLOSED) {
        if (!(reward >= -FLT_MAX && reward <= FLT_MAX)) return BAD_REWARD;
        job->deed = STEPS;
    } else {
        if (w->mode == STEP || !lane->origin) return NO_EPISODE;
        if (reward != 0 || is_terminated || ((const char *)w->truncated.buf)[i]) return NOT_BLANK;
        job->deed = BEGINS;
    }
    if (job->deed < BEGINS) return WRITTEN;
    if ((lane->end + 1) % LANE_ROWS == 0) return NO_KEYS;
    for (int r = job->deed == BEGINS; r < 2; r++) {
        Place place;
        if (!w->tape->n_blocks || find_place(w->tape, lane->end - 1 + r, 1, &place) < 0)
            return NEEDS_ROOM;
        job->block[r] = place.block;
        job->offset[r] = place.offset;
    }
    /* The environments' rows lie far apart. Asking now lets their cache misses overlap. */
    for (int64_t c = 0; c < w->tape->n_columns; c++)
        PREFETCH(w->tape->bases[c * w->tape->n_blocks + job->block[1]] +
                 job->offset[1] * w->tape->row_bytes[c]);
    return WRITTEN;
}

static void copy_values(const Write *w) {
    const Tape *tape = w->tape;
    for (int64_t c = 0; c < tape->n_columns; c++) {
        const int64_t role = ((const int64_t *)w->roles.buf)[c], r = role == OF_OBSERVATION;
        const size_t size = (size_t)tape->row_bytes[c];
        const char *source = w->sources[c].buf;
        for (int64_t i = 0; size && i < w->n; i++) {
            const Job *job = &w->jobs[i];
            if (job->deed < (r ? BEGINS : STEPS)) continue;
            char *to = tape->bases[c * tape->n_blocks + job->block[r]];
            to += (size_t)job->offset[r] * size;
            if (role == OF_REWARD) {
                float reward = (float)reward_of(w, i);
                memcpy(to, &reward, 4);
            } else if (source) {
                memcpy(to, source + (size_t)i * size, size);
            } else {
                memset(to, 0, size);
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
        *e = (Entry){row, 0, b->epoch->id, LAZY | NO_DIST_INPUTS, lane->entry, lane->episode,
                     row - lane->origin, lane->floor, 0, 0};
    }
    e->steps++;
    e->flags = (e->flags & ~(LIVE | (w->has_dist ? NO_DIST_INPUTS : 0))) | (ending ? ending : LIVE);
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
        if (w->jobs[i].deed != STEPS) continue;
        if (!((const char *)w->terminated.buf)[i] && !((const char *)w->truncated.buf)[i]) continue;
        PyObject *total = PyFloat_FromDouble(((double *)w->totals.buf)[i] + (float)reward_of(w, i));
        if (!total || PyList_Append(returns, total) < 0) Py_CLEAR(returns);
        Py_XDECREF(total);
    }
    return returns;
}

static PyObject *write_all(Write *w) {
    const Books *b = &w->books;
    if (b->c->table_hi + w->n > b->n_entries || b->c->runs_hi + w->n > b->n_runs ||
        b->c->journal_size + 2 * w->n > b->n_journal)
        return Py_BuildValue("ii(i[])", NEEDS_ROOM, 0, 0);
    long long steps = 0;
    for (int64_t i = 0; i < w->n; i++) {
        int status = plan(w, i, &w->jobs[i]);
        if (status != WRITTEN) return Py_BuildValue("iL(i[])", status, (long long)i, 0);
        steps += w->jobs[i].deed == STEPS;
    }
    /* Made first, so that nothing can fail once the store has begun to change. */
    PyObject *result = Py_BuildValue("ii(LN)", WRITTEN, 0, steps, finished_returns(w));
    if (!result) return NULL;
    copy_values(w);
    for (int64_t i = 0; i < w->n; i++) {
        Lane *lane = &b->lanes[((const int64_t *)w->own.buf)[i]];
        const int64_t deed = w->jobs[i].deed;
        double *total = (double *)w->totals.buf + i;
        if (deed == STEPS) {
            *total += (float)reward_of(w, i);
            record_step(w, lane, ((const char *)w->terminated.buf)[i]  ? TERMINATED
                                 : ((const char *)w->truncated.buf)[i] ? TRUNCATED : 0);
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
    return result;
}

PyObject *rltask_write(PyObject *self, PyObject *args) {
    (void)self;
    Write w = {0};
    PyObject *books, *capsule, *sources;
    if (!PyArg_ParseTuple(args, "O!Oy*w*iO!y*y*y*y*", &PyTuple_Type, &books, &capsule, &w.own,
                          &w.totals, &w.mode, &PyList_Type, &sources, &w.roles, &w.rewards,
                          &w.terminated, &w.truncated))
        return NULL;
    int status = (w.tape = PyCapsule_GetPointer(capsule, TAPE)) ? check(&w, books, sources) : -1;
    PyObject *result = status < 0 ? NULL : write_all(&w);
    for (int64_t c = 0; c < w.n_sources; c++) PyBuffer_Release(&w.sources[c]);
    free(w.sources);
    free(w.jobs);
    Py_buffer *views[] = {&w.own, &w.totals, &w.roles, &w.rewards, &w.terminated, &w.truncated};
    for (int i = 0; i < 6; i++) PyBuffer_Release(views[i]);
    close_books(&w.books);
    return result;
}
