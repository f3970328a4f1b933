/* Between steps' rows, their priorities' slots, and the leaves of an index's sum tree. */
#include "helper.h"
#include "odds.h"

enum { FREE = -1 };

/* ---- rows and slots ---- */

static inline uint64_t home_of(const Slots *s, int64_t page) {
    return ((uint64_t)page * UINT64_C(0x9E3779B97F4A7C15) >> 32) * s->n_cells >> 32;
}

/* Returns the cell that names a page, or the empty one that would, or null. `at` is its home. */
static inline int32_t *cell_from(const Slots *s, uint64_t at, int64_t page) {
    for (uint64_t tries = s->n_cells; tries--; at = at + 1 < s->n_cells ? at + 1 : 0) {
        const int64_t own = s->cells[at];
        if (own < 0 || (own < s->n_slots >> s->bits && s->pages[own] == page)) return s->cells + at;
    }
    return NULL;
}

/* Returns a row's slot, or -1. */
static inline int64_t slot_from(const Slots *s, uint64_t home, int64_t row) {
    const int32_t *cell = row > 0 ? cell_from(s, home, row >> s->bits) : NULL;
    return cell && *cell >= 0 ? (int64_t)*cell << s->bits | (row & ((1 << s->bits) - 1)) : -1;
}

static inline int64_t slot_of(const Slots *s, int64_t row) {
    return slot_from(s, home_of(s, row >> s->bits), row);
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
            int32_t *cell = cell_from(&s, home_of(&s, row >> s.bits), row >> s.bits);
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

/* ---- an index's leaves ---- */

/* A group of an index's leaves, and the values that they wait to be given. Its tree's levels from
 * `top` on are summed at the end. */
typedef struct {
    const Odds *odds;
    int top;
    int64_t n, leaves[GROUP];
    double values[GROUP];
} Waiting;

static void set_waiting(Waiting *group) {
    double powers[GROUP];
    raise_all(group->values, group->odds->alpha, powers, group->n);
    set_leaves(&group->odds->tree, group->top, group->leaves, powers, group->n);
    group->n = 0;
}

static inline void add_waiting(Waiting *group, int64_t leaf, double value) {
    group->values[group->n] = value;
    group->leaves[group->n++] = leaf;
    if (group->n == GROUP) set_waiting(group);
}

/* An entry's items, and the rows from the first of them up to the last. */
typedef struct { Span span; int64_t stride, origin, end; } Items;

static Items items_of(const Index *index, int64_t at, Span span) {
    const Entry *e = index->table + at;
    const int64_t last = index->rule.stride < 2 || !span.count ? span.first + span.count - 1
                             : start_of(&index->rule, e, span.first, span.count - 1);
    return (Items){span, index->rule.stride, e->row - e->start, last + 1};
}

/* Gives the slots of some rows their masses where an item starts, or else 0. */
static int set_rows(Waiting *group, const Items *items, int64_t row, int64_t stop) {
    const Slots *s = &group->odds->s;
    for (int64_t slot = -1; row < stop; row++) {
        slot = slot >= 0 && row & ((1 << s->bits) - 1) ? slot + 1 : slot_of(s, row);
        if (slot < 0) return fail("a step has no slot");
        const int is_item = starts_at(items->span, items->stride, items->origin, row);
        add_waiting(group, slot, is_item ? s->slots[slot].value : 0);
    }
    return 0;
}

/* Does so for the rows of some items that others lack, with those that there are `now`. */
static int set_outside(Waiting *group, const Items *now, const Items *own, const Items *other) {
    /* With a stride, the row that becomes the first becomes an item. */
    const int64_t first = own->span.first, is_new = own == now && now->stride > 1;
    const int64_t stop = least(own->end, most(other->span.first, first + is_new));
    return set_rows(group, now, first, stop) ||
           set_rows(group, now, most(first, other->end), own->end);
}

/* Updates an entry's span, and the leaves that depend on it. */
static int reweigh_one(Waiting *group, const Index *index, int64_t at, const View *epochs) {
    const int by = group->odds->by;
    if (at < 0 || at >= index->entries) return fail("an entry is outside the table");
    Span span, before = by == BY_MASS ? index->spans[at] : (Span){0};
    if (!is_row(before.first) || !is_row(before.count)) return fail("a span is not valid");
    if (raised(weigh(index, at, epochs, &span))) return -1;
    if (by != BY_MASS) {
        add_waiting(group, at, (double)(by == BY_ITEM ? span.count : span.count > 0));
        return 0;
    }
    const Items old = items_of(index, at, before), new = items_of(index, at, span);
    return set_outside(group, &new, &old, &new) || set_outside(group, &new, &new, &old);
}

FUNCTION(reweigh) {
    Arguments a = {args, n_args, 0};
    Draw draw;
    Odds *odds = next_odds(&a, &draw);
    const View epochs = READ(&a), where = READ(&a);
    const int64_t n = a.has_failed ? -1 : count_of(&where, 8);
    if (n < 0 || count_of(&epochs, 8) < 0) return NULL;
    Waiting group;
    group.odds = odds, group.top = top_for(&odds->tree, n), group.n = odds->drawn = 0;
    for (int64_t i = 0; i < n; i++)
        if (reweigh_one(&group, &draw.index, ((const int64_t *)where.buf)[i], &epochs)) return NULL;
    set_waiting(&group);
    sum_from(&odds->tree, group.top);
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
    View table;
    const double *bounds;
    const char *keys;
    Given given;
    int64_t n;
    const Odds *odds;  /* The watcher at hand, if there is one. */
    int top;           /* As in `Waiting`. */
    uint64_t part_bit; /* The bit of a slot that says whose part it is, or 0 for one part. */
    volatile int has_failed, has_risen; /* Whether some priority is above its page's bound. */
    int64_t slots[STRETCH];             /* -1 for a step that has none. */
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

/* A step that has left may still have a slot. Nothing reads its value, so that does no harm. */
static void look_up(const Slots s, const char *keys, int64_t n, int64_t *restrict slots) {
    for (int64_t i = 0; i < n; i++)
        PREFETCH(s.cells + (slots[i] = (int64_t)home_of(&s, key_at(keys, i) >> s.bits)));
    for (int64_t i = 0; i < n; i++) /* As an integer, since it may be -1. */
        PREFETCH((const char *)((uintptr_t)s.pages + (size_t)s.cells[slots[i]] * 8));
    for (int64_t i = 0; i < n; i++) slots[i] = slot_from(&s, (uint64_t)slots[i], key_at(keys, i));
}

static void find_slots(void *update, int64_t part, int Py_UNUSED(thread)) {
    Update *u = update;
    const Slots s = u->s;
    const int64_t start = part * GROUP, n = least(GROUP, u->n - start);
    const char *keys = u->keys + 8 * start;
    const double *bounds = u->bounds;
    const Given given = u->given;
    int64_t *restrict slots = u->slots + start;
    int has_risen = 0;
    if (u->odds && !memcmp(keys, u->odds->recent_rows + start, (size_t)n * 8))
        memcpy(slots, u->odds->recent_slots + start, (size_t)n * 8);
    else look_up(s, keys, n, slots);
    for (int64_t i = 0; i < n; i++)
        if (slots[i] >= 0) has_risen |= bounds[bound_of(&s, slots[i])] < given_at(given, start + i);
    if (has_risen) u->has_risen = 1;
}

/* Says whether the watcher has an item at a slot's row. */
static int is_item(Update *u, int64_t slot) {
    const Index *index = &u->odds->index;
    const int64_t at = u->s.slots[slot].owner, row = row_of(&u->s, slot);
    const Entry *e = at >= 0 && at < index->n_spans ? (const Entry *)u->table.buf + at : NULL;
    if (e && is_valid(e) && is_row(index->spans[at].first) && is_row(row))
        return starts_at(index->spans[at], index->rule.stride, e->row - e->start, row);
    u->has_failed = 1;
    return 0;
}

static void set_slots(void *update, int64_t part, int Py_UNUSED(thread)) {
    Update *u = update;
    const Given given = u->given;
    const int64_t n = u->n, *slots = u->slots;
    const uint64_t telling = u->part_bit | UINT64_C(1) << 63, wanted = part ? u->part_bit : 0;
    const Tree *tree = u->odds ? &u->odds->tree : NULL;
    Slot *const all = u->s.slots;
    Waiting group;
    group.odds = u->odds, group.top = u->top;
    for (int64_t i = 0; i < n;) {
        int64_t size = 0, items = 0;
        for (; i < n && size < GROUP; i++) {
            group.leaves[size] = slots[i], group.values[size] = given_at(given, i);
            size += ((uint64_t)slots[i] & telling) == wanted;
        }
        for (int64_t k = 0; k < size; k++) {
            PREFETCH(all + group.leaves[k]);
            if (tree) ask_for_leaf(tree, group.leaves[k]);
        }
        for (int64_t k = 0; k < size; k++) {
            const int64_t at = group.leaves[items] = group.leaves[k];
            group.values[items] = all[at].value = group.values[k];
            if (tree && (tree->sums[0][at] > 0 || is_item(u, at))) items++; /* Only items weigh. */
        }
        if ((group.n = items)) set_waiting(&group);
    }
}

/* Takes a dict's next watcher in hand. Returns 1, or 0 after the last, or -1. */
static int next_watcher(Update *u, PyObject *watchers, Py_ssize_t *at) {
    PyObject *watcher;
    u->odds = NULL;
    if (!PyDict_Next(watchers, at, NULL, &watcher)) return 0;
    const Odds *odds = u->odds = PyCapsule_GetPointer(watcher, ODDS);
    if (!odds) return -1;
    return odds->by == BY_MASS && odds->s.slots == u->s.slots && odds->s.n_slots == u->s.n_slots &&
                   odds->index.n_spans == count_of(&u->table, sizeof(Entry))
               ? 1 : fail("a size does not match");
}

/* Sets a stretch's slots, and the tree of the watcher at hand. */
static int reprice(Update *u, int is_shared) {
    const Odds *odds = u->odds;
    u->part_bit = 0, u->top = 0;
    if (odds) {
        u->top = top_for(&odds->tree, u->n);
        u->part_bit = (uint64_t)is_shared << least(3 * most(u->top, odds->tree.depth - 2), 62);
    }
    do_parts(set_slots, u, u->part_bit ? 2 : 1, u->part_bit != 0);
    if (odds) sum_from(&odds->tree, u->top);
    return u->has_failed ? fail("a span is not valid") : 0;
}

FUNCTION(prioritize) {
    Arguments a = {args, n_args, 0};
    Update u;
    u.s = next_slots(&a);
    double *bounds = next_bounds(&a, &u.s);
    u.table = READ(&a);
    const View keys = READ(&a), given = READ(&a);
    PyObject *watchers = next_of_type(&a, &PyDict_Type);
    const int64_t total = keys.len / 8;
    const int is_shared = next_integer(&a) > 1 && total >= shared_from(&u.s);
    if (a.has_failed) return NULL;
    u.bounds = bounds, u.keys = keys.buf, u.has_failed = 0;
    u.given = (Given){given.buf, given.len != keys.len};
    if (keys.len % 8 || given.len != (u.given.is_single ? 4 : 8) * total)
        return none_unless_failed(fail("a size does not match"));
    if (!are_valid(u.given, total)) Py_RETURN_FALSE;
    if (is_shared) rouse();
    int status = 0;
    for (int64_t left = total; !status && left; left -= u.n) {
        Py_ssize_t at = 0;
        if ((status = next_watcher(&u, watchers, &at)) < 0) break;
        u.n = least(left, STRETCH), u.has_risen = 0;
        do_parts(find_slots, &u, (u.n - 1) / GROUP + 1, is_shared);
        for (int64_t i = 0, n = u.has_risen ? u.n : 0; i < n; i++)
            if (u.slots[i] >= 0) raise_bounds(&u.s, bounds, u.slots[i], given_at(u.given, i));
        do status = reprice(&u, is_shared); /* Once even with no watcher. */
        while (!status && (status = next_watcher(&u, watchers, &at)) > 0);
        u.keys += 8 * u.n, u.given.bytes += (u.given.is_single ? 4 : 8) * u.n;
    }
    rest();
    return status ? NULL : Py_NewRef(Py_True);
}

/* Returns an array's type if it is contiguous and has this machine's order of bytes. */
static inline int type_of(PyObject *given) {
    PyArrayObject *array = (PyArrayObject *)given;
    const int is_plain = PyArray_CheckExact(given) && PyArray_IS_C_CONTIGUOUS(array);
    return is_plain && PyArray_ISNOTSWAPPED(array) ? PyArray_TYPE(array) : NPY_NOTYPE;
}

FUNCTION(are_plain) {
    Arguments a = {args, n_args, 0};
    PyObject *keys = next_object(&a), *given = next_object(&a);
    if (a.has_failed) return NULL;
    const int type = type_of(given);
    if (type_of(keys) != NPY_UINT32 || (type != NPY_FLOAT && type != NPY_DOUBLE)) Py_RETURN_FALSE;
    const npy_intp *shape = PyArray_DIMS((PyArrayObject *)keys);
    const npy_intp *lead = PyArray_DIMS((PyArrayObject *)given);
    const int rank = PyArray_NDIM((PyArrayObject *)given);
    int fits = PyArray_NDIM((PyArrayObject *)keys) == rank + 1 && shape[rank] == 2;
    for (int d = 0; fits && d < rank; d++) fits = shape[d] == lead[d];
    return PyBool_FromLong(fits);
}
