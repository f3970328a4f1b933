/* Which items each trajectory has, and the positions of those that are drawn. */
#include "positions.h"

Index next_index(Arguments *a) {
    const View table = READ(a), spans = WRITTEN_TO(a), rule = READ(a);
    Index index = {table.buf, spans.len ? spans.buf : NULL, 0, {0}};
    if (a->has_failed) return index;
    if ((index.entries = count_of(&table, sizeof(Entry))) < 0 ||
        count_of(&rule, sizeof(Rule)) != 1 ||
        (spans.len && count_of(&spans, sizeof(Span)) != index.entries)) {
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

Draw next_draw(Arguments *a) {
    Draw draw = {.index = next_index(a), .shortest = INT64_MAX};
    draw.length = next_integer(a);
    const View positions = WRITTEN_TO(a);
    draw.positions = positions.buf;
    if (a->has_failed) return draw;
    if ((draw.n = count_of(&positions, sizeof(Position))) < 1 || draw.length < 1)
        a->has_failed = fail("the draw has the wrong size");
    return draw;
}

bitgen_t *next_generator(Arguments *a) {
    static PyObject *names[2];
    if (!names[0]) names[0] = PyUnicode_InternFromString("bit_generator");
    if (!names[1]) names[1] = PyUnicode_InternFromString("capsule");
    PyObject *generator = next_object(a);
    PyObject *own =
        generator && names[0] && names[1] ? PyObject_GetAttr(generator, names[0]) : NULL;
    PyObject *capsule = own ? PyObject_GetAttr(own, names[1]) : NULL;
    bitgen_t *bits = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    if (bits && Py_REFCNT(own) < 2) { /* It would be freed here. */
        fail("the generator does not keep its bit generator");
        bits = NULL;
    }
    Py_XDECREF(capsule);
    Py_XDECREF(own);
    a->has_failed = !bits;
    return bits;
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

int weigh(const Index *index, int64_t at, const View *epochs, Span *span) {
    const int64_t n_epochs = count_of(epochs, 8);
    if (n_epochs < 0) return -1;
    if (at < 0 || at >= index->entries) return fail("an entry is outside the table");
    const Entry *e = index->table + at;
    const Rule *rule = &index->rule;
    const int64_t first = first_of(index, e, at);
    if (first < 0) return fail("a trajectory is not valid");
    const int64_t steps = e->row + e->steps - first, usable = steps + rule->margin;
    const int64_t since = index->spans ? index->spans[at].since : 0;
    int64_t count = count_from(rule, e, first - e->row + e->start);
    if (e->flags & GONE || usable < rule->min_length || (since && steps < 1) ||
        (rule->whole && (e->flags & HEADLESS || first > e->row)) ||
        (n_epochs && !contains(epochs->buf, n_epochs, e->epoch)))
        count = 0;
    *span = (Span){first, count, since};
    if (index->spans) index->spans[at] = *span;
    return 0;
}

FUNCTION(weigh) {
    Arguments a = {args, n_args, 0};
    const Index index = next_index(&a);
    const View epochs = READ(&a), where = READ(&a), counts = WRITTEN_TO(&a);
    if (a.has_failed) return NULL;
    const int64_t n = count_of(&where, 8);
    if (n < 0 || count_of(&counts, 8) != n)
        return none_unless_failed(fail("a size does not match"));
    for (int64_t i = 0; i < n; i++) {
        Span span;
        if (weigh(&index, ((const int64_t *)where.buf)[i], &epochs, &span) < 0) return NULL;
        ((double *)counts.buf)[i] = (double)span.count;
    }
    Py_RETURN_NONE;
}

/* With constant flags, the compiler leaves out what they rule out. */
static ALWAYS_INLINE int place_as(Draw *draw, int64_t start, int64_t n, const int64_t *entries,
                                  const int64_t *items, int are_rows, int is_plain) {
    Index index = draw->index;
    if (is_plain) index.spans = NULL, index.rule.history = 0;
    const int64_t length = draw->length, margin = index.rule.margin;
    int64_t shortest = draw->shortest, longest = draw->longest, is_stale = draw->is_stale;
    for (int64_t i = 0; i < n; i++) { /* As integers, since they have not been checked yet. */
        const uintptr_t entry = (uintptr_t)index.table + (size_t)entries[i] * sizeof(Entry);
        PREFETCH((const char *)entry);
        PREFETCH((const char *)(entry + offsetof(Entry, fresh)));
    }
    Position *p = draw->positions + start;
    for (int64_t i = 0; i < n; i++, p++) {
        const int64_t at = entries[i];
        if ((uint64_t)at >= (uint64_t)index.entries) {
            if (at != -1) return fail("an entry is outside the table");
            *p = (Position){.entry = -1};
            shortest = 0;
            continue;
        }
        const Entry *e = index.table + at;
        const int64_t first = first_of(&index, e, at);
        if (first < 0 || (uint64_t)items[i] >= MAX_ROW) return fail("an item is not valid");
        int64_t row = are_rows ? items[i] : first + items[i], reach = length;
        if (!is_plain && !are_rows && (index.rule.stride > 1 || index.rule.lead)) {
            row = start_of(&index.rule, e, first, items[i]);
            reach -= most(first - row, 0);
            row = most(row, first);
        }
        const int64_t end = e->row + e->steps, left = end - row;
        is_stale |= e->fresh != end ? e->flags : 0;
        if (is_plain && row >= first && left > length) { /* Most lie well inside. */
            *p = (Position){row, length, length, 0, e->start + (row - e->row), left, at, 0};
            longest = length;
            continue;
        }
        const int64_t width = least(left + margin, reach), flags = e->flags;
        if (row < first || width < 1) return fail("an item is outside its trajectory");
        const int64_t count = most(least(left + 1, width), 0);
        *p = (Position){row, count, most(least(left, width), 0),
                        flags & (left <= width ? ENDING : 0), e->start + (row - e->row),
                        left, at, 0};
        if (!is_plain && index.rule.burn_in) {
            const int64_t before = least(index.rule.burn_in, row - earliest_of(&index.rule, e));
            *p = (Position){row - before, count + before, p->steps + before, p->ending,
                            p->number - before, left + before, at, index.rule.burn_in - before};
        }
        shortest = least(shortest, width);
        longest = most(longest, width);
    }
    draw->shortest = least(shortest, longest);
    draw->longest = longest;
    draw->is_stale = is_stale & LAZY;
    return 0;
}

int place(Draw *draw, int64_t start, int64_t n, const int64_t *entries, const int64_t *items,
          int are_rows) {
    const Rule *rule = &draw->index.rule;
    if (rule->stride > 1 || rule->lead || rule->burn_in || rule->history ||
        (draw->index.spans && !are_rows))
        return place_as(draw, start, n, entries, items, are_rows, 0);
    return are_rows ? place_as(draw, start, n, entries, items, 1, 1)
                    : place_as(draw, start, n, entries, items, 0, 1);
}

PyObject *placed(const Draw *draw) {
    PyObject *shortest = PyLong_FromLongLong(draw->shortest);
    PyObject *longest = shortest ? PyLong_FromLongLong(draw->longest) : NULL;
    PyObject *result =
        longest ? PyTuple_Pack(3, shortest, longest, draw->is_stale ? Py_True : Py_False) : NULL;
    Py_XDECREF(shortest);
    Py_XDECREF(longest);
    return result;
}

FUNCTION(place) {
    Arguments a = {args, n_args, 0};
    Draw draw = next_draw(&a);
    const View found = READ(&a);
    if (a.has_failed) return NULL;
    if (count_of(&found, 16) != draw.n)
        return none_unless_failed(fail("the draw has the wrong size"));
    const int64_t *entries = found.buf;
    return place(&draw, 0, draw.n, entries, entries + draw.n, 0) < 0 ? NULL : placed(&draw);
}
