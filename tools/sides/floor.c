/* The least that a draw can cost: one thread copies the batch's rows, with every size known.
 *
 * The compiler is given STEPS, BATCH, LENGTH, and the bytes of a row as OBSERVATION and ACTION.
 * `ahead` is how many items before its turn an item is prefetched, where 0 is never, and
 * `is_near` whether to the first-level cache or only to the second. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { LINE = 64, MOST_AHEAD = 48, FAN_OUT = 16 };

typedef struct {
    char *observations, *actions, *rewards, *returns, *next_observations;
} Columns;

Columns store, batch;
float *tree; /* Each level follows the one below it, and the leaves are first. */
int ahead, is_near;

static size_t rows[BATCH + MOST_AHEAD];
static uint64_t state = 1;

static void choose(void) {
    uint64_t x = state;
    for (int i = 0; i < BATCH + MOST_AHEAD; i++) {
        x = x * 6364136223846793005u + 1442695040888963407u;
        rows[i] = (x >> 32) * (STEPS - LENGTH) >> 32;
    }
    state = x;
}

#define ASK(at) (to_first ? __builtin_prefetch(at, 0, 3) : __builtin_prefetch(at, 0, 2))
static inline void prefetch(const char *from, size_t size, int to_first) {
    for (size_t at = 0; at < size; at += LINE) ASK(from + at);
    ASK(from + size - 1);
}

/* Copies `n` rows of a column, from `row` on, as item i. */
#define COPY(to, from, width, row, n) \
    memcpy(out.to + i * (n) * (width), in.from + (row) * (width), (n) * (width))

static inline __attribute__((always_inline)) void gather(int is_slice, int to_first) {
    const Columns in = store, out = batch;
    const size_t distance = ahead;
    for (size_t i = 0; i < BATCH; i++) {
        size_t row = rows[i], later = rows[i + distance];
        if (distance) {
            prefetch(in.observations + later * OBSERVATION, (LENGTH + 1) * OBSERVATION, to_first);
            prefetch(in.actions + later * ACTION, LENGTH * ACTION, to_first);
            prefetch(in.rewards + later * 4, LENGTH * 4, to_first);
            if (is_slice) prefetch(in.returns + later * 4, LENGTH * 4, to_first);
        }
        COPY(observations, observations, OBSERVATION, row, LENGTH);
        COPY(next_observations, observations, OBSERVATION, row + LENGTH, 1);
        COPY(actions, actions, ACTION, row, LENGTH);
        COPY(rewards, rewards, 4, row, LENGTH);
        if (is_slice) COPY(returns, returns, 4, row, LENGTH);
    }
}

void slices(void) {
    choose();
    is_near ? gather(1, 1) : gather(1, 0);
}

void transitions(void) {
    choose();
    is_near ? gather(0, 1) : gather(0, 0);
}

/* Also changes each item's entry on each level of a tree of sums. It searches for nothing. */
void prioritized(void) {
    transitions();
    float *level = tree;
    for (size_t span = 1; span < STEPS; level += STEPS / span + 1, span *= FAN_OUT)
        for (int i = 0; i < BATCH; i++) level[rows[i] >> __builtin_ctzl(span)] += 1;
}
