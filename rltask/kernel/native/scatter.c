/* Copying a write's values, which come time by time, to their lanes. */
#include "writing.h"

/* So many lanes are written to the end before the next, so that their rows stay in the cache. */
enum { TILE = 16, MOVES = 256 };

/* One row of each of some columns: from which time and environment, to which row of a block. */
typedef struct { int64_t t, env, to; char *const *bases; const Extent *extent; } Move;
typedef struct { int n; Move all[MOVES]; } Moves;

static inline void add_move(Moves *moves, const Columns *columns, Share *share, int64_t t,
                            int64_t env, int64_t row) {
    while (row - share->extent->first >= share->extent->rows) share->extent++;
    const Extent *e = share->extent;
    moves->all[moves->n++] = (Move){t, env, row - e->first + e->offset, bases_of(columns, e), e};
}

/* The lanes' rows are too many streams for the hardware to follow, so all are asked for first. */
static inline void ask_for(const Moves *moves, int64_t c, size_t size) {
    for (const Move *m = moves->all, *end = m + moves->n; m < end; m++) {
        const char *to = m->bases[c] + (size_t)m->to * size;
        PREFETCH(to);
        if (size > 4) PREFETCH(to + least((int64_t)size, 128) - 1);
    }
}

static inline void copy_column(const Write *w, const Moves *moves, int64_t c, const Source *source,
                               size_t size) {
    const char *from = source->rows;
    const int64_t by_env = source->is_strided ? source->by_env : (int64_t)size;
    const int64_t by_time = source->is_strided ? source->by_time : w->n * by_env;
    for (const Move *m = moves->all, *end = m + moves->n; m < end; m++)
        copy_small(m->bases[c] + (size_t)m->to * size, from + (m->t * by_time + m->env * by_env),
                   size);
}

/* Makes the moves in the columns of observations, or in all others. */
static int flush(const Write *w, const Values *v, Moves *moves, int is_observation) {
    const Move *end = moves->all + moves->n;
    for (int64_t c = 0; moves->n && c < v->columns->n_columns; c++) {
        const int64_t role = v->roles[c];
        const size_t size = (size_t)v->columns->row_bytes[c];
        const Source *source = &v->sources[c];
        /* Returns are calculated when they are read. */
        if ((role == OF_OBSERVATION) != is_observation || role == OF_RETURN) continue;
        if (size && moves->n > 1) ask_for(moves, c, size);
        if (role == OF_REWARD) {
            for (const Move *m = moves->all; m < end; m++) {
                const float reward = (float)reward_of(w, m->t * w->n + m->env);
                memcpy(m->bases[c] + m->to * 4, &reward, 4);
            }
        } else if (!size) {
            for (const Move *m = moves->all; m < end; m++) {
                const Place at = {m->extent - v->columns->extents, m->to - m->extent->offset};
                if (put_cell(v, c, at, source->array, m->t * w->n + m->env) < 0) return -1;
            }
        } else if (!source->rows) {
            for (const Move *m = moves->all; m < end; m++)
                if (size == 1) m->bases[c][m->to] = (char)source->fill;
                else memset(m->bases[c] + (size_t)m->to * size, source->fill, size);
        } else if (size == 4) { /* With a constant size, each copy is one instruction. */
            copy_column(w, moves, c, source, 4);
        } else {
            copy_column(w, moves, c, source, size);
        }
    }
    return moves->n = 0;
}

int scatter(const Write *w) {
    const Columns *columns = w->values->columns;
    Moves steps, seen, resets;
    steps.n = seen.n = resets.n = 0;
    for (int64_t first = 0; first < w->n; first += TILE) {
        const int64_t n = least(TILE, w->n - first);
        int64_t ends[TILE];
        for (int64_t i = 0; i < n; i++) ends[i] = w->shares[first + i].lane->end;
        for (int64_t t = 0; t < w->times; t++) {
            for (int64_t i = 0, env = first; i < n; i++, env++) {
                Share *own = &w->shares[env];
                const int deed = w->deeds[t * w->n + env];
                if (deed & STEPS) add_move(&steps, columns, own, t, env, ends[i] - 1);
                if (deed & (STEPS | BEGINS)) add_move(&seen, columns, own, t, env, ends[i]++);
                if (deed & RESTARTS) add_move(&resets, columns, own, t, env, ends[i]++);
            }
            const int is_last = t + 1 == w->times && first + n == w->n;
            if ((is_last || seen.n > MOVES - TILE) &&
                (flush(w, w->values, &seen, 1) < 0 || flush(w, w->values, &steps, 0) < 0 ||
                 (w->resets && flush(w, w->resets, &resets, 1) < 0)))
                return -1;
        }
    }
    return 0;
}
