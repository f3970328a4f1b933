/* An index as C sees it: which items each trajectory has, and where a drawn one lies. */
#pragma once
#include "arguments.h"

typedef struct {
    int64_t length, min_length, live_length, margin, history, whole, stride, lead, burn_in;
} Rule;

/* Rounds towards minus infinity. */
static inline int64_t floor_of(int64_t a, int64_t stride) {
    return stride < 2 ? a : a / stride - (a % stride < 0);
}

/* Says whether a span of a rule with no lead has an item at a row. Step 0 is at `origin`. */
static inline int starts_at(Span span, int64_t stride, int64_t origin, int64_t row) {
    if (stride < 2 || row <= span.first)
        return (uint64_t)row - (uint64_t)span.first < (uint64_t)span.count;
    return (row - origin) % stride == 0 &&
           (row - origin) / stride - floor_of(span.first - origin, stride) < span.count;
}

typedef struct {
    const Entry *table;
    Span *spans; /* One for each entry, or null. */
    int64_t entries, n_spans;
    Rule rule;
} Index;

/* What a draw places its items by, and what is known of those that it has placed. */
typedef struct {
    Index index;
    int64_t length, shortest, longest, is_stale;
    Fault fault;
} Draw;

/* Reads (spans, rule) into an index. Its table, which moves more often, comes with each call. */
Index next_index(Arguments *a);
void next_table(Arguments *a, Index *index);

/* Returns the row at which an entry's k-th item starts. With a lead, that may be before `first`. */
int64_t start_of(const Rule *rule, const Entry *e, int64_t first, int64_t k);

/* Works out an entry's span, and keeps it if the index has spans. `epochs` are int64. */
Fault weigh(const Index *index, int64_t at, const View *epochs, Span *span);
/* Works it out alone, whatever the entry's epoch. */
Fault span_of(const Index *index, int64_t at, Span *span);

/* Places an item of any kind. It is given by its number in the entry, or else it `is_row`. */
Fault place_one(Draw *draw, Position *p, int64_t at, int64_t item, int is_row);

/* Says whether `place_usual` may be tried. */
static inline int has_usual(const Index *index, int are_rows) {
    const Rule *rule = &index->rule;
    return !rule->burn_in && (are_rows || (rule->stride < 2 && !rule->lead && !index->spans));
}

/* Places an item if it has its full length and all its frames, and says whether it has. That is
 * what `place_one` comes to for most. The entry's numbers are not checked, so they may wrap. */
static ALWAYS_INLINE int place_usual(const Index *index, int64_t length, Position *p, int64_t at,
                                     int64_t item, int is_row) {
    if ((uint64_t)at >= (uint64_t)index->entries) return 0;
    const Entry *e = index->table + at;
    const uint64_t first = (uint64_t)e->row, steps = (uint64_t)e->steps;
    const uint64_t skip = (uint64_t)item - (is_row ? first : 0), left = steps - skip;
    if (skip > steps || left < (uint64_t)length ||
        (index->rule.history && (uint64_t)e->floor + (uint64_t)e->start > first))
        return 0;
    const int64_t row = (int64_t)(first + skip), number = (int64_t)((uint64_t)e->start + skip);
    const int64_t ending = e->flags & (left == (uint64_t)length ? ENDING : 0);
    *p = (Position){row, length, length, ending, number, (int64_t)left, at, 0};
    return 1;
}

/* As integers, since the entry has not been checked yet. */
static inline void ask_for_entry(const Index *index, int64_t at) {
    const uintptr_t entry = (uintptr_t)index->table + (size_t)at * sizeof(Entry);
    PREFETCH((const char *)entry);
    PREFETCH((const char *)(entry + offsetof(Entry, fresh)));
}

/* Writes n positions. */
Fault place(Draw *draw, Position *positions, int64_t n, const int64_t *entries,
            const int64_t *items, int are_rows);

/* Returns what Python is told of a draw's positions. */
PyObject *placed(const Draw *draw);
