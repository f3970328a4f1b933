/* Writing one step of each of several environments. */
#include "books.h"
#include "tape.h"

enum { CLOSE, RESET, STEP, STEP_OR_RESET };
enum { WRITTEN, NEEDS_ROWS, NO_EPISODE, BAD_REWARD, NOT_BLANK, NO_KEYS };
enum { OF_STEP, OF_OBSERVATION, OF_REWARD };
enum { NOTHING, ENDS, BEGINS, STEPS }; /* What one environment does. */

typedef struct { int64_t deed, block[2], offset[2]; } Job; /* The step's row, and the next. */

typedef struct {
    const Tape *tape;
    Books books;
    Py_buffer own, roles, rewards, terminated, truncated, *sources;
    long long epoch;
    int mode, has_dist;
    int64_t n, n_sources;
    Job *jobs;
} Write;

static int check(Write *w, PyObject *sources) {
    const Tape *tape = w->tape;
    const Books *b = &w->books;
    int64_t n = w->n = count_of(&w->own, 8), width = tape->n_columns;
    if (open_books(&w->books) < 0 || n < 0) return -1;
    if (count_of(&w->rewards, 8) != n || w->terminated.len != n || w->truncated.len != n ||
        count_of(&w->roles, 8) != width || PyList_Size(sources) != width || !tape->is_writable)
        return fail("a size does not match");
    if (b->c->table_hi + n > b->n_entries || b->c->runs_hi + n > b->n_runs ||
        b->c->journal_size + 2 * n > b->n_journal)
        return fail("an array has no room");
    w->sources = calloc((size_t)width + 1, sizeof(Py_buffer));
    w->jobs = calloc((size_t)n + 1, sizeof(Job));
    if (!w->sources || !w->jobs) {
        PyErr_NoMemory();
        return -1;
    }
    for (int64_t c = 0; c < width; c++) {
        PyObject *source = PyList_GetItem(sources, (Py_ssize_t)c);
        if (!source || (source != Py_None && PyObject_GetBuffer(source, &w->sources[c], PyBUF_SIMPLE) < 0))
            return -1;
        w->n_sources++;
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
    const double reward = ((const double *)w->rewards.buf)[i];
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
            return NEEDS_ROWS;
        job->block[r] = place.block;
        job->offset[r] = place.offset;
    }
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
            char *to = tape->bases[c * tape->n_blocks + job->block[r]] + (size_t)job->offset[r] * size;
            if (role == OF_REWARD) {
                float reward = (float)((const double *)w->rewards.buf)[i];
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
    Entry *e = lane->state == OPEN ? find_entry(b, lane->entry) : NULL;
    lane->floor = most(lane->floor, row - (MAX_FRAMES - 1));
    if (!e || e->epoch != w->epoch) {
        lane->entry = c->next_id++;
        if (lane->state == READY) lane->episode = lane->entry;
        if (e) { /* A cut. */
            e->flags &= ~LIVE;
            e->next = lane->entry;
            touch(b, e);
        }
        e = &b->table[c->table_hi++];
        *e = (Entry){row, 0, w->epoch, LAZY | NO_DIST_INPUTS, lane->entry, lane->episode,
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
    c->clock++;
    lane->end++;
    lane->state = ending ? CLOSED : OPEN;
}

static void write_all(Write *w) {
    const Books *b = &w->books;
    for (int64_t i = 0; i < w->n; i++) {
        b->c->env = i;
        if ((b->c->status = plan(w, i, &w->jobs[i])) != WRITTEN) return;
    }
    copy_values(w);
    for (int64_t i = 0; i < w->n; i++) {
        Lane *lane = &b->lanes[((const int64_t *)w->own.buf)[i]];
        const int64_t deed = w->jobs[i].deed;
        if (deed == STEPS) {
            record_step(w, lane, ((const char *)w->terminated.buf)[i]  ? TERMINATED
                                 : ((const char *)w->truncated.buf)[i] ? TRUNCATED : 0);
        } else if (deed != NOTHING) {
            Entry *e = lane->state == OPEN ? find_entry(b, lane->entry) : NULL;
            if (e) {
                e->flags = (e->flags & ~LIVE) | TRUNCATED;
                touch(b, e);
            }
            lane->state = deed == BEGINS ? READY : CLOSED;
            lane->origin = lane->floor = deed == BEGINS ? lane->end++ : 0;
            lane->episode = 0;
        }
    }
    b->c->done = 1;
}

PyObject *rltask_write(PyObject *self, PyObject *args) {
    (void)self;
    Write w = {0};
    PyObject *capsule, *sources;
    if (!PyArg_ParseTuple(args, BOOKS "Oy*iO!y*y*y*y*Lp", BOOK_VIEWS(w.books), &capsule, &w.own,
                          &w.mode, &PyList_Type, &sources, &w.roles, &w.rewards, &w.terminated,
                          &w.truncated, &w.epoch, &w.has_dist))
        return NULL;
    int status = (w.tape = PyCapsule_GetPointer(capsule, TAPE)) ? check(&w, sources) : -1;
    if (!status) write_all(&w);
    for (int64_t c = 0; c < w.n_sources; c++) PyBuffer_Release(&w.sources[c]);
    free(w.sources);
    free(w.jobs);
    Py_buffer *views[] = {&w.own, &w.roles, &w.rewards, &w.terminated, &w.truncated};
    for (int i = 0; i < 5; i++) PyBuffer_Release(views[i]);
    return close_books(&w.books, status);
}
