/* Which items each trajectory has, and the positions of those that are drawn. */
#include "helper.h"
#include "positions.h"
#include "tree.h"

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
    const Index index = next_index(&a);
    const View epochs = READ(&a), where = READ(&a), counts = WRITTEN_TO(&a);
    if (a.has_failed) return NULL;
    const int64_t n = count_of(&where, 8);
    if (n < 0 || count_of(&epochs, 8) < 0 || count_of(&counts, 8) != n)
        return none_unless_failed(fail("a size does not match"));
    for (int64_t i = 0; i < n; i++) {
        Span span;
        if (raised(weigh(&index, ((const int64_t *)where.buf)[i], &epochs, &span))) return NULL;
        ((double *)counts.buf)[i] = (double)span.count;
    }
    Py_RETURN_NONE;
}

/* Places an item of any kind. */
static Fault place_one(Draw *draw, Position *p, int64_t at, int64_t item, int is_row) {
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

/* Places items from i on, for as long as they have their full length and all their frames, and
 * returns where it stopped. It is what `place_one` comes to for most. */
static ALWAYS_INLINE int64_t place_usual(Draw *draw, Position *restrict positions, int64_t i,
                                         int64_t n, const int64_t *entries, const int64_t *items,
                                         int are_rows) {
    const Entry *table = draw->index.table;
    const int64_t length = draw->length, history = draw->index.rule.history, from = i;
    int64_t flags = 0;
    for (; i < n && (uint64_t)entries[i] < (uint64_t)draw->index.entries; i++) {
        const Entry *e = table + entries[i]; /* Its numbers are not checked, so may wrap. */
        const uint64_t first = (uint64_t)e->row, steps = (uint64_t)e->steps;
        const uint64_t skip = (uint64_t)items[i] - (are_rows ? first : 0), left = steps - skip;
        if (skip >= steps || left < (uint64_t)length ||
            (history && (uint64_t)e->floor + (uint64_t)e->start > first))
            break;
        flags |= (uint64_t)e->fresh != first + steps ? e->flags : 0;
        const int64_t row = (int64_t)(first + skip), number = (int64_t)((uint64_t)e->start + skip);
        const int64_t ending = e->flags & ENDING & -(int64_t)(left == (uint64_t)length);
        positions[i] =
            (Position){row, length, length, ending, number, (int64_t)left, entries[i], 0};
    }
    draw->is_stale |= flags & LAZY;
    if (i > from) draw->longest = length;
    return i;
}

Fault place(Draw *draw, int64_t start, int64_t n, const int64_t *entries, const int64_t *items,
            int are_rows) {
    const Index *index = &draw->index;
    const int is_each_step = index->rule.stride < 2 && !index->rule.lead && !index->spans;
    const int is_plain = !index->rule.burn_in && (are_rows || is_each_step);
    for (int64_t i = 0; i < n; i++) { /* As integers, since they have not been checked yet. */
        const uintptr_t entry = (uintptr_t)index->table + (size_t)entries[i] * sizeof(Entry);
        PREFETCH((const char *)entry);
        PREFETCH((const char *)(entry + offsetof(Entry, fresh)));
    }
    Position *positions = draw->positions + start;
    Fault fault = NULL;
    for (int64_t i = 0; i < n && !fault; i++) {
        if (is_plain)
            i = are_rows ? place_usual(draw, positions, i, n, entries, items, 1)
                         : place_usual(draw, positions, i, n, entries, items, 0);
        if (i < n) fault = place_one(draw, positions + i, entries[i], items[i], are_rows);
    }
    return fault;
}

static PyObject *placed(const Draw *draw) {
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
    Draw draw = next_draw(&a);
    const View found = READ(&a);
    if (a.has_failed) return NULL;
    if (count_of(&found, 16) != draw.n)
        return none_unless_failed(fail("the draw has the wrong size"));
    const int64_t *entries = found.buf;
    draw.fault = place(&draw, 0, draw.n, entries, entries + draw.n, 0);
    return placed(&draw);
}

/* Some of a draw's items, whose numbers have been generated. Each thread has a copy of the draw. */
typedef struct {
    Draw draws[2];
    Chooser chooser;
    const void *odds;
    int64_t start, n, each, part_size;
    double uniforms[STRETCH];
} Stretch;

static void choose_part(void *whole, int64_t part, int thread) {
    Stretch *s = whole;
    const int64_t at = part * s->part_size;
    Draw *draw = s->draws + thread;
    const Fault fault = s->chooser(draw, s->odds, s->start + at, least(s->n - at, s->part_size),
                                   s->uniforms + at * s->each);
    if (fault) draw->fault = fault;
}

PyObject *draw_all(Draw *draw, bitgen_t *bits, int each, Chooser chooser, const void *odds,
                   int is_shared) {
    Stretch s;
    s.draws[0] = s.draws[1] = *draw;
    s.chooser = chooser, s.odds = odds, s.each = each, s.part_size = GROUP >> is_shared;
    if (is_shared) rouse();
    for (s.start = 0; s.start < draw->n; s.start += s.n) {
        s.n = least(draw->n - s.start, STRETCH / each);
        for (int64_t i = 0; i < s.n * each; i++) s.uniforms[i] = bits->next_double(bits->state);
        do_parts(choose_part, &s, (s.n - 1) / s.part_size + 1, is_shared);
    }
    const Draw *own = s.draws, *other = s.draws + 1;
    draw->shortest = least(own->shortest, other->shortest);
    draw->longest = most(own->longest, other->longest);
    draw->is_stale = own->is_stale | other->is_stale;
    draw->fault = own->fault ? own->fault : other->fault;
    return placed(draw);
}
