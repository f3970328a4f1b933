/* Which items each trajectory has, and the positions of those that are drawn. */
#include "positions.h"

Index next_index(Arguments *a) {
    const View spans = WRITTEN_TO(a), rule = READ(a);
    Index index = {.spans = spans.len ? spans.buf : NULL};
    if (a->has_failed) return index;
    if ((index.n_spans = count_of(&spans, sizeof(Span))) < 0 ||
        count_of(&rule, sizeof(Rule)) != 1) {
        a->has_failed = fail("a size does not match");
        return index;
    }
    index.rule = *(const Rule *)rule.buf;
    if (!is_row(index.rule.length) || !is_row(index.rule.live_length) ||
        !is_row(index.rule.history) || !is_row(index.rule.margin) ||
        (uint64_t)(index.rule.stride | index.rule.lead | index.rule.burn_in) > LANE_ROWS ||
        !is_row(index.rule.min_length))
        a->has_failed = fail("the rule is not valid");
    return index;
}

void next_table(Arguments *a, Index *index) {
    const View table = READ(a);
    index->table = table.buf;
    if (!a->has_failed && ((index->entries = count_of(&table, sizeof(Entry))) < 0 ||
                           (index->spans && index->n_spans != index->entries)))
        a->has_failed = fail("a size does not match");
}

static int contains(const int64_t *sorted, int64_t n, int64_t value) {
    for (; n > 1; n -= n / 2) sorted += sorted[n / 2] <= value ? n / 2 : 0;
    return *sorted == value;
}

/* Returns an entry's first row that has the frames for its stack. */
static inline int64_t earliest_of(const Rule *rule, const Entry *e) {
    return most(e->row, e->floor > e->row - e->start ? e->floor + rule->history : 0);
}

/* Returns the row of an entry's first item, or -1 if the entry is not valid. */
static inline int64_t first_of(const Index *index, const Entry *e, int64_t at) {
    const int64_t since = index->spans ? index->spans[at].since : 0;
    if ((uint64_t)(e->row | e->steps | e->start | e->floor | since) >= MAX_ROW) return -1;
    return most(earliest_of(&index->rule, e), since);
}

/* Returns which multiple of the stride the first item stands for, given its step's number. */
static inline int64_t lowest_of(const Rule *rule, int64_t number) {
    return rule->lead ? -floor_of(rule->lead - number, rule->stride)
                      : floor_of(number, rule->stride);
}

int64_t start_of(const Rule *rule, const Entry *e, int64_t first, int64_t k) {
    const int64_t origin = e->row - e->start, stride = most(rule->stride, 1);
    if ((double)k * (double)stride > 0x1p60) return MAX_ROW;
    const int64_t row = origin + (lowest_of(rule, first - origin) + k) * stride;
    return rule->lead ? row : most(row, first);
}

/* Returns how many items an entry has, if it has any, from the step with some number on. */
static inline int64_t count_from(const Rule *rule, const Entry *e, int64_t number) {
    int64_t end = e->start + e->steps, last = end - rule->live_length;
    if (!(e->flags & LIVE && rule->live_length)) {
        end += rule->margin;
        last = end - rule->length; /* The first slice that reaches the end is the last. */
        if (last > number && rule->stride > 1) {
            const int64_t next_multiple = -floor_of(-last, rule->stride) * rule->stride;
            last = least(next_multiple, most(end - rule->min_length, last));
        }
        last = most(last, number);
    }
    if (last < number - rule->lead) return 0;
    return floor_of(last, rule->stride) - lowest_of(rule, number) + 1;
}

Fault span_of(const Index *index, int64_t at, Span *span) {
    if (at < 0 || at >= index->entries) return "an entry is outside the table";
    const Entry *e = index->table + at;
    const Rule *rule = &index->rule;
    const int64_t first = first_of(index, e, at);
    if (first < 0) return "a trajectory is not valid";
    const int64_t steps = e->row + e->steps - first, usable = steps + rule->margin;
    const int64_t since = index->spans ? index->spans[at].since : 0;
    *span = (Span){first, count_from(rule, e, first - e->row + e->start), since};
    if (e->flags & GONE || usable < rule->min_length || (since && steps < 1) ||
        (rule->whole && (e->flags & HEADLESS || first > e->row)))
        span->count = 0;
    return NULL;
}

Fault weigh(const Index *index, int64_t at, const View *epochs, Span *span) {
    const Fault fault = span_of(index, at, span);
    if (fault) return fault;
    if (epochs->len && !contains(epochs->buf, epochs->len / 8, index->table[at].epoch))
        span->count = 0;
    if (index->spans) index->spans[at] = *span;
    return NULL;
}

FUNCTION(weigh) {
    Arguments a = {args, n_args, 0};
    Index index = next_index(&a);
    next_table(&a, &index);
    const View epochs = READ(&a), where = READ(&a);
    const int64_t n = a.has_failed ? -1 : count_of(&where, 8);
    if (n < 0 || count_of(&epochs, 8) < 0) return NULL;
    for (int64_t i = 0; i < n; i++) {
        Span span;
        if (raised(weigh(&index, ((const int64_t *)where.buf)[i], &epochs, &span))) return NULL;
    }
    Py_RETURN_NONE;
}

Fault place_one(Draw *draw, Position *p, int64_t at, int64_t item, int is_row) {
    const Index *index = &draw->index;
    const Rule *rule = &index->rule;
    if ((uint64_t)at >= (uint64_t)index->entries) {
        *p = (Position){.entry = -1};
        draw->shortest = 0;
        return at == -1 ? NULL : "an entry is outside the table";
    }
    const Entry *e = index->table + at;
    const int64_t first = first_of(index, e, at);
    if (first < 0 || (uint64_t)item >= MAX_ROW) return "an item is not valid";
    int64_t row = is_row ? item : first + item, reach = draw->length;
    if (!is_row && (rule->stride > 1 || rule->lead)) {
        row = start_of(rule, e, first, item);
        reach -= most(first - row, 0);
        row = most(row, first);
    }
    const int64_t end = e->row + e->steps, left = end - row;
    const int64_t width = least(left + rule->margin, reach);
    if (row < first || width < 1) return "an item is outside its trajectory";
    const int64_t before = least(rule->burn_in, row - earliest_of(rule, e));
    *p = (Position){row - before, most(least(left + 1, width), 0) + before,
                    most(least(left, width), 0) + before, e->flags & (left <= width ? ENDING : 0),
                    e->start + (row - e->row) - before, left + before, at, rule->burn_in - before};
    draw->is_stale |= e->fresh != end ? e->flags & LAZY : 0;
    draw->shortest = least(draw->shortest, width);
    draw->longest = most(draw->longest, width);
    return NULL;
}

/* Places items from i on, for as long as they are usual, and returns where it stopped. */
static ALWAYS_INLINE int64_t place_each(Draw *draw, Position *restrict positions, int64_t i,
                                        int64_t n, const int64_t *entries, const int64_t *items,
                                        int are_rows) {
    const Index index = draw->index;
    const int64_t length = draw->length, from = i;
    int64_t flags = 0;
    for (; i < n && place_usual(&index, length, positions + i, entries[i], items[i], are_rows);) {
        const Entry *e = index.table + entries[i++];
        flags |= (uint64_t)e->fresh != (uint64_t)e->row + (uint64_t)e->steps ? e->flags : 0;
    }
    draw->is_stale |= flags & LAZY;
    if (i > from) draw->longest = length;
    return i;
}

Fault place(Draw *draw, Position *positions, int64_t n, const int64_t *entries,
            const int64_t *items, int are_rows) {
    Fault fault = NULL;
    for (int64_t i = 0; i < n && !fault; i++) {
        if (has_usual(&draw->index, are_rows))
            i = are_rows ? place_each(draw, positions, i, n, entries, items, 1)
                         : place_each(draw, positions, i, n, entries, items, 0);
        if (i < n) fault = place_one(draw, positions + i, entries[i], items[i], are_rows);
    }
    return fault;
}

PyObject *placed(const Draw *draw) {
    if (raised(draw->fault)) return NULL;
    PyObject *shortest = PyLong_FromLongLong(least(draw->shortest, draw->longest));
    PyObject *longest = shortest ? PyLong_FromLongLong(draw->longest) : NULL;
    PyObject *result =
        longest ? PyTuple_Pack(3, shortest, longest, draw->is_stale ? Py_True : Py_False) : NULL;
    Py_XDECREF(shortest);
    Py_XDECREF(longest);
    return result;
}

FUNCTION(place) {
    Arguments a = {args, n_args, 0};
    Draw draw = {.index = next_index(&a), .shortest = INT64_MAX};
    next_table(&a, &draw.index);
    draw.length = next_integer(&a);
    const View positions = WRITTEN_TO(&a), found = READ(&a);
    if (a.has_failed) return NULL;
    const int64_t n = count_of(&positions, sizeof(Position)), *entries = found.buf;
    if (n < 1 || draw.length < 1 || count_of(&found, 16) != n)
        return none_unless_failed(fail("the draw has the wrong size"));
    for (int64_t i = 0; i < n; i++) ask_for_entry(&draw.index, entries[i]);
    draw.fault = place(&draw, positions.buf, n, entries, entries + n, 0);
    return placed(&draw);
}
