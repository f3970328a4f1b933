/* Which items each trajectory has, and the positions of those that are drawn. */
#include "arguments.h"

typedef struct { int64_t length, min_length, live_length, margin, history, whole; } Rule;

static int contains(const int64_t *sorted, int64_t n, int64_t value) {
    for (; n > 1; n -= n / 2) sorted += sorted[n / 2] <= value ? n / 2 : 0;
    return *sorted == value;
}

static int weigh(const View b[6]) {
    int64_t entries = count_of(&b[0], sizeof(Entry)), n = count_of(&b[1], 8);
    int64_t rules = count_of(&b[2], sizeof(Rule)), epochs = count_of(&b[3], 8);
    int64_t n_spans = count_of(&b[4], sizeof(Span)), n_counts = count_of(&b[5], 8);
    if (entries < 0 || n < 0 || rules < 0 || epochs < 0 || n_spans < 0 || n_counts < 0) return -1;
    if (rules != 1 || n_spans != entries || n_counts != n) return fail("a size does not match");
    const Rule rule = *(const Rule *)b[2].buf;
    if (!is_row(rule.length) || !is_row(rule.live_length) || !is_row(rule.history) ||
        !is_row(rule.margin))
        return fail("the rule is not valid");
    for (int64_t i = 0; i < n; i++) {
        int64_t at = ((const int64_t *)b[1].buf)[i];
        if (at < 0 || at >= entries) return fail("an entry is outside the table");
        const Entry *e = (const Entry *)b[0].buf + at;
        Span *span = (Span *)b[4].buf + at;
        if (!is_valid(e) || !is_row(span->since)) return fail("a trajectory is not valid");
        int64_t first = most(e->row, span->since), count;
        if (e->floor > e->row - e->start) first = most(first, e->floor + rule.history);
        int64_t steps = e->row + e->steps - first, usable = steps + rule.margin;
        if (e->flags & LIVE && rule.live_length)
            count = most(steps - rule.live_length + 1, 0);
        else
            count = most(usable - rule.length + 1, 1);
        if (e->flags & GONE || usable < rule.min_length ||
            (rule.whole && (e->flags & HEADLESS || first > e->row)) ||
            (epochs && !contains(b[3].buf, epochs, e->epoch)))
            count = 0;
        span->first = first;
        span->count = count;
        ((double *)b[5].buf)[i] = (double)count;
    }
    return 0;
}

FUNCTION(weigh) {
    Arguments a = {args, n_args, 0};
    View b[6]; /* table, where, rule, epochs, spans, counts */
    for (int i = 0; i < 6; i++) b[i] = next_view(&a, i >= 4);
    return none_unless_failed(a.has_failed ? -1 : weigh(b));
}

static int place(const View b[4], int64_t length, int64_t margin, long long extremes[2]) {
    int64_t entries = count_of(&b[0], sizeof(Entry)), n_spans = count_of(&b[1], sizeof(Span));
    int64_t n = count_of(&b[2], 16), room = count_of(&b[3], sizeof(Position));
    if (entries < 0 || n_spans < 0 || n < 0 || room < 0) return -1;
    if (n < 1 || room != n || n_spans != entries || length < 1 || !is_row(margin))
        return fail("the draw has the wrong size");
    const int64_t *found = b[2].buf;
    for (int64_t i = 0; i < n; i++) { /* As integers, since they have not been checked yet. */
        const uintptr_t entry = (uintptr_t)b[0].buf + (size_t)found[i] * sizeof(Entry);
        PREFETCH((const char *)entry);
        PREFETCH((const char *)(entry + offsetof(Entry, floor)));
        PREFETCH((const char *)((uintptr_t)b[1].buf + (size_t)found[i] * sizeof(Span)));
    }
    for (int64_t i = 0; i < n; i++) {
        int64_t at = found[i], item = found[n + i];
        Position p = {.entry = -1};
        int64_t width = 0;
        if (at != -1) {
            if (at < 0 || at >= entries) return fail("an entry is outside the table");
            const Entry *e = (const Entry *)b[0].buf + at;
            const Span *span = (const Span *)b[1].buf + at;
            if (!is_valid(e) || !is_row(span->first) || !is_row(item) || item >= span->count)
                return fail("an item is outside its trajectory");
            int64_t row = span->first + item, left = e->row + e->steps - row;
            if (row < e->row || left + margin < 1) return fail("an item is outside its trajectory");
            width = least(left + margin, length);
            int64_t count = most(least(left + 1, width), 0);
            p = (Position){row, count, most(least(left, count), 0),
                           left <= width ? e->flags & ENDING : 0,
                           e->start + (row - e->row), left, at};
        }
        ((Position *)b[3].buf)[i] = p;
        extremes[0] = least(extremes[0], width);
        extremes[1] = most(extremes[1], width);
    }
    return 0;
}

FUNCTION(place) {
    Arguments a = {args, n_args, 0};
    View b[4]; /* table, spans, found, positions */
    for (int i = 0; i < 3; i++) b[i] = READ(&a);
    const int64_t length = next_integer(&a), margin = next_integer(&a);
    b[3] = WRITTEN_TO(&a);
    long long extremes[2] = {INT64_MAX, 0};
    if (a.has_failed || place(b, length, margin, extremes) < 0) return NULL;
    return Py_BuildValue("LL", extremes[0], extremes[1]);
}
