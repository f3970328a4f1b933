/* Between steps' rows, their priorities' slots, and the items that start at them. */
#include "tree.h"

/* Side by side, so that a draw brings into the cache what the update then writes. */
typedef struct { double value; int64_t owner; } Slot;

typedef struct {
    int bits;
    const int64_t *pages;
    Slot *slots;
    const Span *spans;
    int64_t n_slots, n_spans;
} Slots;

static Slots next_slots(Arguments *a) {
    const int64_t bits = next_integer(a);
    const View pages = READ(a), slots = WRITTEN_TO(a);
    Slots s = {(int)bits, pages.buf, slots.buf, NULL, 0, 0};
    if (!a->has_failed &&
        (bits < 0 || bits > 12 || (s.n_slots = count_of(&slots, sizeof(Slot))) < 0 ||
         count_of(&pages, 8) * (1 << bits) != s.n_slots))
        a->has_failed = fail("a size does not match");
    return s;
}

static Slots next_slots_and_spans(Arguments *a) {
    Slots s = next_slots(a);
    const View spans = READ(a);
    s.spans = spans.buf;
    if (!a->has_failed && (s.n_spans = count_of(&spans, sizeof(Span))) < 0) a->has_failed = 1;
    return s;
}

/* Returns the heap of bounds, whose leaves are the pages. */
static double *next_bounds(Arguments *a, const Slots *s) {
    const View bounds = WRITTEN_TO(a);
    if (!a->has_failed && count_of(&bounds, 8) != 2 * (s->n_slots >> s->bits))
        a->has_failed = fail("a size does not match");
    return bounds.buf;
}

static inline void set_value(const Slots *s, double *bounds, int64_t slot, double value) {
    s->slots[slot].value = value;
    for (int64_t at = (s->n_slots + slot) >> s->bits; at && bounds[at] < value; at /= 2)
        bounds[at] = value;
}

static inline int is_held(const Slots *s, const Entry *table, int64_t n, int64_t slot, int64_t row) {
    if (s->slots[slot].owner < 0 || s->slots[slot].owner >= n) return 0;
    const Entry *e = table + s->slots[slot].owner;
    return !(e->flags & GONE) && row >= e->row &&
           (uint64_t)row - (uint64_t)e->row < (uint64_t)e->steps;
}

FUNCTION(highest) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots(&a);
    double *bounds = next_bounds(&a, &s);
    const View table = READ(&a);
    const int64_t entries = a.has_failed ? -1 : count_of(&table, sizeof(Entry));
    if (entries < 0) return NULL;
    const int64_t n = s.n_slots >> s.bits;
    for (int64_t turn = 0; turn < n; turn++) { /* Each turn makes one page's bound exact. */
        int64_t at = 1;
        while (at < n) at = 2 * at + (bounds[2 * at + 1] > bounds[2 * at]);
        const uint64_t first = (uint64_t)s.pages[at - n] << s.bits;
        double best = 0;
        for (int64_t i = 0; i < 1 << s.bits && best < bounds[at]; i++) {
            const int64_t slot = (at - n) << s.bits | i, row = (int64_t)(first | (uint64_t)i);
            if (s.slots[slot].value > best && is_held(&s, table.buf, entries, slot, row))
                best = s.slots[slot].value;
        }
        if (best >= bounds[at]) break;
        for (bounds[at] = best; at /= 2;)
            bounds[at] = bounds[2 * at + (bounds[2 * at + 1] > bounds[2 * at])];
    }
    return PyFloat_FromDouble(n ? bounds[1] : 0);
}

static inline int is_owned(const Slots *s, int64_t slot) {
    return slot >= 0 && slot < s->n_slots && s->slots[slot].owner >= 0 &&
           s->slots[slot].owner < s->n_spans;
}

/* Returns the item that starts at a slot which `is_owned`, or -1. */
static inline int64_t item_at(const Slots *s, int64_t slot) {
    const Span *span = &s->spans[s->slots[slot].owner];
    const uint64_t row =
        (uint64_t)s->pages[slot >> s->bits] << s->bits | ((uint64_t)slot & ((1u << s->bits) - 1));
    const uint64_t item = row - (uint64_t)span->first;
    return span->count > 0 && item < (uint64_t)span->count ? (int64_t)item : -1;
}

/* Returns a row's slot, or -1. `order` has the n pages sorted, and then where each one is. */
static inline int64_t slot_of(const Slots *s, const int64_t *order, int64_t n, int64_t row) {
    const int64_t page = row >> s->bits;
    int64_t at = row > 0 && is_row(order[0]) ? page - order[0] : -1; /* If they have no gap. */
    if (at < 0 || at >= n || order[at] != page) {
        at = 0;
        for (int64_t span = n; span > 1; span -= span / 2)
            at += order[at + span / 2] <= page ? span / 2 : 0;
    }
    if (row < 1 || order[at] != page || order[n + at] < 0 || order[n + at] >= s->n_slots >> s->bits)
        return -1;
    return order[n + at] << s->bits | (row & ((1 << s->bits) - 1));
}

FUNCTION(enrol) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots(&a);
    double *bounds = next_bounds(&a, &s);
    const View order = READ(&a), table = READ(&a), runs = READ(&a);
    const int64_t since = next_integer(&a);
    const double value = next_number(&a);
    if (a.has_failed) return NULL;
    const int64_t n_pages = count_of(&order, 16), entries = count_of(&table, sizeof(Entry));
    const int64_t n = count_of(&runs, sizeof(Run));
    if (n_pages < 1 || n < 0 || entries < (n > 0) || !is_row(since))
        return none_unless_failed(fail("a size does not match"));
    for (const Run *run = runs.buf; run < (const Run *)runs.buf + n; run++) {
        if (!is_row(run->row) || !is_row(run->count) || !is_row(run->seq))
            return none_unless_failed(fail("a run is not valid"));
        const Entry *e = table.buf;
        for (int64_t span = entries; span > 1; span -= span / 2)
            e += e[span / 2].id <= run->id ? span / 2 : 0;
        for (int64_t t = most(since - run->seq, 0); t < run->count; t++) {
            const int64_t slot = slot_of(&s, order.buf, n_pages, run->row + t);
            if (slot < 0) Py_RETURN_FALSE;
            s.slots[slot].owner = e - (const Entry *)table.buf;
            if (value >= 0) set_value(&s, bounds, slot, value);
        }
    }
    Py_RETURN_TRUE;
}

/* The rows of one span that lie before another, or after it. */
static inline Span outside(const Span *own, const Span *other, int is_after) {
    const int64_t end = own->first + own->count;
    const int64_t first = is_after ? most(own->first, other->first + other->count) : own->first;
    return (Span){first, most((is_after ? end : least(end, other->first)) - first, 0), 0};
}

FUNCTION(moved) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots(&a);
    const View order = READ(&a), old = READ(&a), new = READ(&a);
    if (a.has_failed) return NULL;
    const int64_t n_pages = count_of(&order, 16), n = count_of(&old, sizeof(Span));
    if (n_pages < 1 || n < 0 || count_of(&new, sizeof(Span)) != n)
        return none_unless_failed(fail("a size does not match"));
    const Span *spans[] = {old.buf, new.buf};
    int64_t total = 0;
    for (int64_t i = 0; i < 2 * n; i++)
        if (!is_row(spans[i / n][i % n].first) || spans[i / n][i % n].count < 0 ||
            spans[i / n][i % n].count > s.n_slots)
            return none_unless_failed(fail("a span is not valid"));
    for (int kind = 0; kind < 4; kind++)
        for (int64_t i = 0; i < n && !(total >> 40); i++)
            total += outside(&spans[kind % 2][i], &spans[1 - kind % 2][i], kind / 2).count;
    if (total >> 40 || total > NPY_MAX_INTP / 8)
        return none_unless_failed(fail("a span is not valid"));
    PyObject *result = PyArray_SimpleNew(1, &(npy_intp){(npy_intp)total}, NPY_INT64);
    int64_t *out = result ? PyArray_DATA((PyArrayObject *)result) : NULL;
    for (int kind = 0; result && kind < 4; kind++)
        for (int64_t i = 0; i < n; i++) {
            const Span rows = outside(&spans[kind % 2][i], &spans[1 - kind % 2][i], kind / 2);
            for (int64_t t = 0; t < rows.count; t++)
                *out++ = slot_of(&s, order.buf, n_pages, rows.first + t);
        }
    return result;
}

FUNCTION(prioritize) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots(&a);
    double *bounds = next_bounds(&a, &s);
    const View order = READ(&a), table = READ(&a), keys = READ(&a), given = READ(&a);
    const View slots_out = WRITTEN_TO(&a), values_out = WRITTEN_TO(&a);
    if (a.has_failed) return NULL;
    const int64_t entries = count_of(&table, sizeof(Entry)), n_pages = count_of(&order, 16);
    const int64_t n = count_of(&slots_out, 8);
    const int is_single = given.len == 4 * n && (uintptr_t)given.buf % 4 == 0;
    if (entries < 0 || n_pages < 1 || n < 0 || keys.len != 8 * n || count_of(&values_out, 8) != n ||
        (!is_single && count_of(&given, 8) != n))
        return none_unless_failed(fail("a size does not match"));
    int64_t *slots = slots_out.buf, held = 0, row;
    double *values = values_out.buf;
    for (int64_t i = 0; i < n; i++) {
        values[i] = is_single ? ((const float *)given.buf)[i] : ((const double *)given.buf)[i];
        if (!(values[i] >= 0 && values[i] <= FLT_MAX)) Py_RETURN_NONE;
        memcpy(&row, (const char *)keys.buf + 8 * i, 8);
        if ((slots[i] = slot_of(&s, order.buf, n_pages, row)) >= 0) PREFETCH(s.slots + slots[i]);
    }
    for (int64_t i = 0; i < n; i++) {
        const int64_t slot = slots[i];
        memcpy(&row, (const char *)keys.buf + 8 * i, 8);
        if (slot < 0 || !is_held(&s, table.buf, entries, slot, row)) continue;
        set_value(&s, bounds, slot, values[i]);
        slots[held++] = slot;
    }
    for (int64_t i = 0; i < held; i++) values[i] = s.slots[slots[i]].value;
    return PyLong_FromLongLong(held);
}

FUNCTION(reprice) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots_and_spans(&a);
    const View nodes = WRITTEN_TO(&a), where = READ(&a), masses = WRITTEN_TO(&a);
    if (a.has_failed) return NULL;
    const int64_t n = count_of(&where, 8), *slot = where.buf;
    if (n < 0 || count_of(&masses, 8) != n)
        return none_unless_failed(fail("a size does not match"));
    for (int64_t i = 0; i < n; i++) {
        if (!is_owned(&s, slot[i])) return none_unless_failed(fail("a slot is not valid"));
        if (item_at(&s, slot[i]) < 0) ((double *)masses.buf)[i] = 0;
    }
    return none_unless_failed(assign(&nodes, most(s.n_slots, 1), &where, &masses));
}

FUNCTION(pick) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots_and_spans(&a);
    const View nodes = READ(&a), numbers = WRITTEN_TO(&a), found = WRITTEN_TO(&a);
    if (a.has_failed || descend(&nodes, s.n_slots, &numbers, 0, &found) < 0) return NULL;
    const int64_t n = numbers.len / 8;
    const double *leaves = nodes.buf, lowest = leaves[nodes.len / 8 - 1];
    int64_t *entries = found.buf, *items = entries + n;
    for (int64_t i = 0; i < n; i++) PREFETCH(s.slots + entries[i]);
    for (int64_t i = 0; i < n; i++) {
        const int64_t slot = entries[i];
        if (!is_owned(&s, slot)) return none_unless_failed(fail("a slot is not valid"));
        ((double *)numbers.buf)[i] = lowest / leaves[slot];
        entries[i] = s.slots[slot].owner;
        items[i] = item_at(&s, slot);
    }
    Py_RETURN_NONE;
}
