/* The slots that hold the steps' priorities. fallback/priorities.py says how they lie. */
#pragma once
#include "arguments.h"

/* Side by side, so that a draw brings into the cache what the update then writes. */
typedef struct { double value; int64_t owner; } Slot;

typedef struct {
    int bits;
    int64_t *pages, n_slots;
    Slot *slots;
    int32_t *cells; /* The hash table of the pages. */
    uint64_t n_cells;
} Slots;

static inline Slots next_slots(Arguments *whole) {
    PyObject *items[4];
    Arguments group = open_group(whole, items, 4), *a = &group;
    const int64_t bits = next_integer(a);
    const View pages = WRITTEN_TO(a), slots = WRITTEN_TO(a), cells = WRITTEN_TO(a);
    Slots s = {(int)bits, pages.buf, 0, slots.buf, cells.buf, (uint64_t)cells.len / 4};
    if (!a->has_failed &&
        (bits < 0 || bits > 12 || (s.n_slots = count_of(&slots, sizeof(Slot))) < 0 ||
         count_of(&pages, 8) * (1 << bits) != s.n_slots || count_of(&cells, 8) < 1 ||
         s.n_cells > INT32_MAX))
        a->has_failed = fail("a size does not match");
    close_group(whole, a);
    return s;
}

static inline int64_t row_of(const Slots *s, int64_t slot) {
    const uint64_t first = (uint64_t)s->pages[slot >> s->bits] << s->bits;
    return (int64_t)first | (slot & ((1 << s->bits) - 1));
}

/* Returns from how many items on a second thread pays. It has to wake first, and slots that would
 * fit one core's cache must then go back and forth between two. */
static inline int64_t shared_from(const Slots *s) { return s->n_slots > 1 << 17 ? 512 : 2048; }
