/* Between steps' rows, their priorities' slots, and the items that start at them. */
#include "helper.h"
#include "positions.h"
#include "tree.h"

enum { FREE = -1 };
enum { SHARED_FROM = 512 }; /* Fewer items are done before a second thread has woken. */

/* Side by side, so that a draw brings into the cache what the update then writes. */
typedef struct { double value; int64_t owner; } Slot;

typedef struct {
    int bits;
    int64_t *pages, n_slots;
    Slot *slots;
    int32_t *cells; /* The hash table of the pages. */
    uint64_t n_cells;
} Slots;

static Slots next_slots(Arguments *a) {
    const int64_t bits = next_integer(a);
    const View pages = WRITTEN_TO(a), slots = WRITTEN_TO(a), cells = WRITTEN_TO(a);
    Slots s = {(int)bits, pages.buf, 0, slots.buf, cells.buf, (uint64_t)cells.len / 4};
    if (!a->has_failed &&
        (bits < 0 || bits > 12 || (s.n_slots = count_of(&slots, sizeof(Slot))) < 0 ||
         count_of(&pages, 8) * (1 << bits) != s.n_slots || count_of(&cells, 8) < 1 ||
         s.n_cells > INT32_MAX))
        a->has_failed = fail("a size does not match");
    return s;
}

/* ---- rows and slots ---- */

static inline uint64_t home_of(const Slots *s, int64_t page) {
    return ((uint64_t)page * UINT64_C(0x9E3779B97F4A7C15) >> 32) * s->n_cells >> 32;
}

/* Returns the cell that names a page, or the empty one that would, or null. */
static inline int32_t *cell_of(const Slots *s, int64_t page) {
    uint64_t at = home_of(s, page);
    for (uint64_t tries = s->n_cells; tries--; at = at + 1 < s->n_cells ? at + 1 : 0) {
        const int64_t own = s->cells[at];
        if (own < 0 || (own < s->n_slots >> s->bits && s->pages[own] == page)) return s->cells + at;
    }
    return NULL;
}

/* Returns a row's slot, or -1. */
static inline int64_t slot_of(const Slots *s, int64_t row) {
    const int32_t *cell = row > 0 ? cell_of(s, row >> s->bits) : NULL;
    return cell && *cell >= 0 ? (int64_t)*cell << s->bits | (row & ((1 << s->bits) - 1)) : -1;
}

static inline int64_t row_of(const Slots *s, int64_t slot) {
    const uint64_t first = (uint64_t)s->pages[slot >> s->bits] << s->bits;
    return (int64_t)first | (slot & ((1 << s->bits) - 1));
}

/* Returns the heap of bounds, whose leaves are the pages. */
static double *next_bounds(Arguments *a, const Slots *s) {
    const View bounds = WRITTEN_TO(a);
    if (!a->has_failed && count_of(&bounds, 8) != 2 * (s->n_slots >> s->bits))
        a->has_failed = fail("a size does not match");
    return bounds.buf;
}

static inline int64_t bound_of(const Slots *s, int64_t slot) {
    return (s->n_slots + slot) >> s->bits;
}

static inline void raise_bounds(const Slots *s, double *bounds, int64_t slot, double value) {
    for (int64_t at = bound_of(s, slot); at && bounds[at] < value; at /= 2) bounds[at] = value;
}

static inline int is_held(const Slots *s, const Entry *table, int64_t n, int64_t slot,
                          int64_t row) {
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

FUNCTION(enrol) {
    Arguments a = {args, n_args, 0};
    const Slots s = next_slots(&a);
    double *bounds = next_bounds(&a, &s);
    const View table = READ(&a), runs = READ(&a);
    const int64_t since = next_integer(&a);
    const double value = next_number(&a);
    int64_t taken = next_integer(&a);
    if (a.has_failed) return NULL;
    const int64_t entries = count_of(&table, sizeof(Entry)), n = count_of(&runs, sizeof(Run));
    if (n < 0 || entries < (n > 0) || !is_row(since) || taken < 0)
        return none_unless_failed(fail("a size does not match"));
    const int64_t n_pages = s.n_slots >> s.bits, within = (1 << s.bits) - 1;
    for (const Run *run = runs.buf; run < (const Run *)runs.buf + n; run++) {
        if (run->row < 1 || !is_row(run->row) || !is_row(run->count) || !is_row(run->seq))
            return none_unless_failed(fail("a run is not valid"));
        const Entry *e = table.buf;
        for (int64_t span = entries; span > 1; span -= span / 2)
            e += e[span / 2].id <= run->id ? span / 2 : 0;
        for (int64_t row = run->row + most(since - run->seq, 0); row < run->row + run->count;) {
            int32_t *cell = cell_of(&s, row >> s.bits);
            if (cell && *cell < 0) {
                while (taken < n_pages && s.pages[taken] != FREE) taken++;
                if (taken < least(n_pages, INT32_MAX))
                    s.pages[*cell = (int32_t)taken] = row >> s.bits;
            }
            if (!cell || *cell < 0) Py_RETURN_NONE;
            const int64_t first = (int64_t)*cell << s.bits;
            do {
                s.slots[first | (row & within)].owner = e - (const Entry *)table.buf;
                if (value >= 0) s.slots[first | (row & within)].value = value;
            } while (++row & within && row < run->row + run->count);
            if (value >= 0) raise_bounds(&s, bounds, first, value);
        }
    }
    return PyLong_FromLongLong(taken);
}

/* ---- masses ---- */

static inline uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, 8);
    return bits;
}

static inline double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, 8);
    return value;
}

/* Raises a group to a power, as the fallback's `power` does. */
static ALWAYS_INLINE void raise_each(const double *values, double exponent, double *restrict powers,
                                     int64_t n) {
    static const double ln2 = 0.6931471805599453, rounder = 0x1.8p52;
    static const double odd[] = {1, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13};
    static const double taylor[] = {1,        1,        1. / 2,    1. / 6,     1. / 24,
                                    1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880};
    const uint64_t root = UINT64_C(0x3FE6A09E667F3BCD); /* The square root of a half. */
    for (int64_t i = 0; i < n; i++) {
        const uint64_t bits = bits_of(values[i] * 0x1p64) + (bits_of(1) - root);
        const double whole = from_bits(bits >> 52 | bits_of(0x1p52)) - (0x1p52 + 1023 + 64);
        const double m = from_bits((bits << 12 >> 12) + root), s = (m - 1) / (m + 1);
        double sum = odd[6];
        for (int j = 5; j >= 0; j--) sum = add_product(odd[j], sum, s * s);
        const double log = exponent * add_product(whole, sum, s * (2 / ln2));
        powers[i] = log > -1021 ? log : -1021;
    }
    for (int64_t i = 0; i < n; i++) {
        const double rounded = powers[i] + rounder, t = (powers[i] - (rounded - rounder)) * ln2;
        double sum = taylor[9];
        for (int j = 8; j >= 0; j--) sum = add_product(taylor[j], sum, t);
        const uint64_t is_positive = -(bits_of(values[i]) << 1 != 0 ? UINT64_C(1) : 0);
        powers[i] = sum * from_bits((bits_of(rounded) + 1023) << 52 & is_positive);
    }
}

#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("avx2"))) static void raise_fours(const double *values, double exponent,
                                                        double *powers, int64_t n) {
    raise_each(values, exponent, powers, n);
}
#endif

static void raise_all(const double *values, double exponent, double *powers, int64_t n) {
    if (exponent == 1) memcpy(powers, values, (size_t)n * 8);
#if defined(__x86_64__) && defined(__GNUC__)
    else if (__builtin_cpu_supports("avx2")) raise_fours(values, exponent, powers, n);
#endif
    else raise_each(values, exponent, powers, n);
}

/* One index's tree over the slots. Its levels from `top` on are summed at the end. */
typedef struct { Tree tree; double alpha; int top; } Masses;

/* A group of slots, and the priorities that their leaves wait to be given. */
typedef struct { int64_t n, slots[GROUP]; double values[GROUP]; } Waiting;

static void next_masses(Arguments *a, const Slots *s, int64_t changes, Masses *masses) {
    const View nodes = WRITTEN_TO(a);
    masses->alpha = next_number(a);
    if (!a->has_failed) a->has_failed = tree_from(&masses->tree, &nodes, most(s->n_slots, 1));
    if (!a->has_failed) masses->top = top_for(&masses->tree, changes);
}

static void set_masses(const Masses *masses, Waiting *group) {
    double powers[GROUP];
    raise_all(group->values, masses->alpha, powers, group->n);
    set_leaves(&masses->tree, masses->top, group->slots, powers, group->n);
    group->n = 0;
}

/* An entry's items, and the rows from the first of them up to the last. */
typedef struct { Span span; int64_t stride, origin, end; } Items;

static Items items_of(const Index *index, int64_t at, Span span) {
    const Entry *e = index->table + at;
    const int64_t last = index->rule.stride < 2 || !span.count ? span.first + span.count - 1
                             : start_of(&index->rule, e, span.first, span.count - 1);
    return (Items){span, index->rule.stride, e->row - e->start, last + 1};
}

typedef struct { Slots s; Masses masses; Waiting group; } Reweighing;

/* Gives the slots of some rows their masses where an item starts, or else 0. */
static int set_rows(Reweighing *r, const Items *items, int64_t row, int64_t stop) {
    for (int64_t slot = -1; row < stop; row++) {
        slot = slot >= 0 && row & ((1 << r->s.bits) - 1) ? slot + 1 : slot_of(&r->s, row);
        if (slot < 0) return fail("a step has no slot");
        const int is_item = starts_at(items->span, items->stride, items->origin, row);
        r->group.values[r->group.n] = is_item ? r->s.slots[slot].value : 0;
        r->group.slots[r->group.n++] = slot;
        if (r->group.n == GROUP) set_masses(&r->masses, &r->group);
    }
    return 0;
}

/* Does so for the rows of some items that others lack, with those that there are `now`. */
static int set_outside(Reweighing *r, const Items *now, const Items *own, const Items *other) {
    /* With a stride, the row that becomes the first becomes an item. */
    const int64_t first = own->span.first, is_new = own == now && now->stride > 1;
    const int64_t stop = least(own->end, most(other->span.first, first + is_new));
    return set_rows(r, now, first, stop) || set_rows(r, now, most(first, other->end), own->end);
}

FUNCTION(reweigh) {
    Arguments a = {args, n_args, 0};
    const Index index = next_index(&a);
    const View epochs = READ(&a), where = READ(&a);
    Reweighing r;
    r.s = next_slots(&a), r.group.n = 0;
    next_masses(&a, &r.s, where.len / 8, &r.masses);
    const int64_t n = a.has_failed ? -1 : count_of(&where, 8);
    if (n < 0 || count_of(&epochs, 8) < 0) return NULL;
    for (int64_t i = 0; i < n; i++) {
        const int64_t at = ((const int64_t *)where.buf)[i];
        if (!index.spans || at < 0 || at >= index.entries || !is_row(index.spans[at].first) ||
            !is_row(index.spans[at].count))
            return none_unless_failed(fail("a span is not valid"));
        Span before = index.spans[at], span;
        if (raised(weigh(&index, at, &epochs, &span))) return NULL;
        const Items old = items_of(&index, at, before), new = items_of(&index, at, span);
        if (set_outside(&r, &new, &old, &new) || set_outside(&r, &new, &new, &old)) return NULL;
    }
    set_masses(&r.masses, &r.group);
    sum_from(&r.masses.tree, r.masses.top);
    Py_RETURN_NONE;
}

/* ---- an update ---- */

/* The priorities that a caller gave: floats if they are `single`, or else doubles. */
typedef struct { const char *bytes; int is_single; } Given;

/* A stretch of keys and their priorities. First their slots are found, which changes nothing. Then
 * the slots are set, and each watcher's tree. Threads share that by subtree, so that a repeated key
 * stays with one of them. */
typedef struct {
    Slots s;
    const Entry *table;
    const double *bounds;
    const char *keys;
    Given given;
    int64_t entries, n;
    const Masses *masses; /* Of the watcher at hand, if there is one, as are the next three. */
    const Span *spans;
    int64_t n_spans, stride;
    uint64_t part_bit; /* The bit of a slot that says whose part it is, or 0 for one part. */
    volatile int has_failed, has_risen; /* Whether some priority is above its page's bound. */
    int64_t slots[STRETCH];             /* -1 for a step that is not held. */
} Update;

static inline double given_at(Given given, int64_t i) {
    float single;
    double value;
    if (given.is_single) return memcpy(&single, given.bytes + 4 * i, 4), single;
    return memcpy(&value, given.bytes + 8 * i, 8), value;
}

static int are_valid(Given given, int64_t n) {
    int is_valid = 1;
    for (int64_t i = 0; given.is_single && i < n; i++) /* By itself, so that it vectorizes. */
        is_valid &= ((float)given_at(given, i) >= 0) & ((float)given_at(given, i) <= FLT_MAX);
    for (int64_t i = 0; !given.is_single && i < n; i++)
        is_valid &= (given_at(given, i) >= 0) & (given_at(given, i) <= FLT_MAX);
    return is_valid;
}

static inline int64_t key_at(const char *keys, int64_t i) {
    int64_t row;
    memcpy(&row, keys + 8 * i, 8);
    return row;
}

static void find_slots(void *update, int64_t part, int Py_UNUSED(thread)) {
    Update *u = update;
    const Slots s = u->s;
    const int64_t start = part * GROUP;
    const char *keys = u->keys + 8 * start;
    const double *bounds = u->bounds;
    const Given given = u->given;
    const int64_t n = least(GROUP, u->n - start), entries = u->entries;
    int64_t *restrict slots = u->slots + start;
    int has_risen = 0;
    for (int64_t i = 0; i < n; i++) PREFETCH(s.cells + home_of(&s, key_at(keys, i) >> s.bits));
    for (int64_t i = 0; i < n; i++) {
        if ((slots[i] = slot_of(&s, key_at(keys, i))) < 0) continue;
        PREFETCH(s.slots + slots[i]);
        PREFETCH(bounds + bound_of(&s, slots[i]));
    }
    for (int64_t i = 0; i < n; i++)
        if (slots[i] >= 0 && is_held(&s, u->table, entries, slots[i], key_at(keys, i)))
            has_risen |= bounds[bound_of(&s, slots[i])] < given_at(given, start + i);
        else slots[i] = -1;
    if (has_risen) u->has_risen = 1;
}

static void set_slots(void *update, int64_t part, int Py_UNUSED(thread)) {
    Update *u = update;
    const Masses *masses = u->masses;
    const Given given = u->given;
    const Span *spans = u->spans;
    const int64_t n = u->n, stride = u->stride, n_spans = u->n_spans, *slots = u->slots;
    const uint64_t telling = u->part_bit | UINT64_C(1) << 63, wanted = part ? u->part_bit : 0;
    const double *leaves = masses ? masses->tree.sums[0] : NULL;
    const double *lows = masses ? masses->tree.least[1] : NULL;
    const char *keys = u->keys;
    Slot *const all = u->s.slots;
    Waiting group;
    for (int64_t i = 0; i < n;) {
        int64_t own[GROUP], size = 0, items = 0;
        for (; i < n && size < GROUP; i++) {
            own[size] = i;
            size += ((uint64_t)slots[i] & telling) == wanted;
        }
        for (int64_t k = 0; k < size; k++) {
            const int64_t at = slots[own[k]];
            all[at].value = given_at(given, own[k]);
            if (!masses) continue;
            PREFETCH(spans + least(all[at].owner, n_spans));
            PREFETCH(leaves + at);
            PREFETCH(lows + (at >> 3));
        }
        for (int64_t k = 0; masses && k < size; k++) {
            const int64_t at = group.slots[items] = slots[own[k]], row = key_at(keys, own[k]);
            const int64_t owner = all[at].owner;
            group.values[items] = all[at].value;
            const Entry *e = u->table + owner;
            if (owner >= n_spans ||
                (stride > 1 && (!is_valid(e) || !is_row(spans[owner].first) || !is_row(row))))
                u->has_failed = 1;
            else items += starts_at(spans[owner], stride, stride > 1 ? e->row - e->start : 0, row);
        }
        if ((group.n = items)) set_masses(masses, &group);
    }
}

/* Sets a stretch's slots, and the tree of a watcher: (spans, stride, nodes, alpha), or null. */
static int reprice(Update *u, PyObject *watcher, int is_shared) {
    Masses masses;
    u->masses = watcher ? &masses : NULL;
    u->spans = NULL, u->n_spans = u->stride = 0, u->part_bit = 0;
    if (watcher) {
        PyObject *items[4];
        Arguments whole = {&watcher, 1, 0}, a = open_group(&whole, items, 4);
        const View spans = READ(&a);
        u->spans = spans.buf, u->stride = next_integer(&a);
        next_masses(&a, &u->s, u->n, &masses);
        if (a.has_failed || (u->n_spans = count_of(&spans, sizeof(Span))) < 0) return -1;
        u->part_bit = (uint64_t)is_shared << least(3 * most(masses.top, masses.tree.depth - 2), 62);
    }
    do_parts(set_slots, u, u->part_bit ? 2 : 1, u->part_bit != 0);
    if (watcher) sum_from(&masses.tree, masses.top);
    return u->has_failed ? fail("a span is not valid") : 0;
}

FUNCTION(prioritize) {
    Arguments a = {args, n_args, 0};
    Update u;
    u.s = next_slots(&a);
    double *bounds = next_bounds(&a, &u.s);
    const View table = READ(&a), keys = READ(&a), given = READ(&a);
    PyObject *watchers = next_of_type(&a, &PyDict_Type);
    const int64_t total = keys.len / 8;
    const int is_shared = next_integer(&a) > 1 && total >= SHARED_FROM;
    if (a.has_failed) return NULL;
    u.table = table.buf, u.entries = count_of(&table, sizeof(Entry)), u.bounds = bounds;
    u.keys = keys.buf, u.given = (Given){given.buf, given.len != keys.len}, u.has_failed = 0;
    if (u.entries < 0 || keys.len % 8 || given.len != (u.given.is_single ? 4 : 8) * total)
        return none_unless_failed(fail("a size does not match"));
    if (!are_valid(u.given, total)) Py_RETURN_FALSE;
    if (is_shared) rouse();
    int status = 0;
    for (int64_t left = total; !status && left; left -= u.n) {
        u.n = least(left, STRETCH), u.has_risen = 0;
        do_parts(find_slots, &u, (u.n - 1) / GROUP + 1, is_shared);
        for (int64_t i = 0, n = u.has_risen ? u.n : 0; i < n; i++)
            if (u.slots[i] >= 0) raise_bounds(&u.s, bounds, u.slots[i], given_at(u.given, i));
        PyObject *watcher = NULL;
        for (Py_ssize_t at = 0; !status && PyDict_Next(watchers, &at, NULL, &watcher);)
            status = reprice(&u, watcher, is_shared);
        if (!watcher) status = reprice(&u, NULL, is_shared);
        u.keys += 8 * u.n, u.given.bytes += (u.given.is_single ? 4 : 8) * u.n;
    }
    rest();
    return status ? NULL : Py_NewRef(Py_True);
}

/* ---- a draw ---- */

typedef struct { Slots s; Tree tree; double beta; float *weights; } Picking;

static Fault pick_group(Draw *draw, const void *odds, int64_t start, int64_t n, double *numbers) {
    const Picking *p = odds;
    const Slots s = p->s;
    const Tree *tree = &p->tree;
    const double total = tree->sums[tree->depth][0], lowest = tree->least[tree->depth][0];
    int64_t slots[GROUP], entries[GROUP], rows[GROUP];
    double powers[GROUP];
    for (int64_t i = 0; i < n; i++) numbers[i] *= total, slots[i] = 0;
    const Fault fault = descend(tree, tree->depth, slots, numbers, n);
    if (fault) return fault;
    for (int64_t i = 0; i < n; i++) {
        if (slots[i] >= s.n_slots) return "the tree is not valid";
        PREFETCH(s.slots + slots[i]);
        PREFETCH(s.pages + (slots[i] >> s.bits));
        const double ratio = lowest / tree->sums[0][slots[i]];
        numbers[i] = ratio > DBL_MIN ? ratio : DBL_MIN;
    }
    raise_all(numbers, p->beta, powers, n);
    for (int64_t i = 0; i < n; i++) {
        p->weights[start + i] = (float)powers[i];
        entries[i] = s.slots[slots[i]].owner;
        rows[i] = row_of(&s, slots[i]);
    }
    return place(draw, start, n, entries, rows, 1);
}

FUNCTION(pick) {
    Arguments a = {args, n_args, 0};
    Draw draw = next_draw(&a);
    bitgen_t *bits = next_generator(&a);
    Picking p;
    p.s = next_slots(&a);
    const View nodes = READ(&a);
    p.beta = next_number(&a);
    const View weights = WRITTEN_TO(&a);
    const int is_shared = next_integer(&a) > 1 && draw.n >= SHARED_FROM;
    if (a.has_failed || tree_from(&p.tree, &nodes, most(p.s.n_slots, 1)) < 0) return NULL;
    if (weights.len != 4 * draw.n || (uintptr_t)(p.weights = weights.buf) % 4)
        return none_unless_failed(fail("the draw has the wrong size"));
    if (!(p.tree.sums[p.tree.depth][0] > 0)) Py_RETURN_NONE;
    return draw_all(&draw, bits, 1, pick_group, &p, is_shared);
}
