/* Laying drawn positions end to end in the rows of a batch. */
#include "arguments.h"

/* A position goes to the first row with room, among so many before the last that took one. */
enum { OPEN_ROWS = 16 };

/* Returns a position cut to its room, to be the batch's `index`-th and begin at a flat index. */
static inline Position laid_at(Position p, int64_t room, int64_t index, int64_t width, int64_t at) {
    p.count = least(p.count, room);
    p.steps = least(p.steps, room);
    p.ending = p.steps == p.left ? p.ending : 0;
    p.shift = at - index * width;
    return p;
}

/* Padding takes a row to itself. */
static inline int64_t size_of(const Position *p, int64_t width) {
    return p->count ? p->count : width;
}

/* Row r begins with the r-th position. Each of these returns how many it lays, or 0. */
static int64_t go_on(const Position *given, int64_t k, int64_t n, int64_t width, Position *out) {
    int64_t laid = 0, next = n;
    for (int64_t row = 0; row < n; row++)
        for (int64_t used = 0; used < width; laid++) {
            const int64_t i = used ? next++ : row;
            if (i >= k) return 0;
            out[laid] = laid_at(given[i], width - used, laid, width, row * width + used);
            used += size_of(out + laid, width);
        }
    return laid;
}

static int64_t fit(const Position *given, int64_t k, int64_t n, int64_t width, Position *out) {
    int64_t *used = PyMem_Calloc((size_t)(2 * n + 1 + k), 8);
    if (!used) return -!PyErr_NoMemory();
    int64_t *begins = used + n, *ats = begins + n + 1, laid = 0;
    for (int64_t lowest = 0, row; laid < k; laid++) {
        const int64_t size = size_of(given + laid, width);
        for (row = lowest; row < n && used[row] + size > width;) row++;
        if (row == n) break;
        ats[laid] = row * width + used[row];
        used[row] += size;
        begins[row + 1]++;
        lowest = most(lowest, row - OPEN_ROWS);
    }
    for (int64_t row = 0; row < n; row++) begins[row + 1] += begins[row];
    for (int64_t i = 0; laid < k && i < laid; i++) {
        const int64_t index = begins[ats[i] / width]++;
        out[index] = laid_at(given[i], width, index, width, ats[i]);
    }
    PyMem_Free(used);
    return laid < k ? laid : 0;
}

FUNCTION(pack) {
    Arguments a = {args, n_args, 0};
    const View given = READ(&a);
    const int64_t n = next_integer(&a), width = next_integer(&a), is_whole = next_integer(&a);
    const View out = WRITTEN_TO(&a);
    const int64_t k = a.has_failed ? -1 : count_of(&given, sizeof(Position));
    if (k < 0) return NULL;
    int is_valid = count_of(&out, sizeof(Position)) == k && n > 0 && n <= k && k <= INT32_MAX &&
                   width > 0 && width <= INT32_MAX;
    for (int64_t i = 0; is_valid && i < k; i++)
        is_valid = (uint64_t)((const Position *)given.buf)[i].count <= (uint64_t)width;
    if (!is_valid) return none_unless_failed(fail("the positions are not valid"));
    const int64_t laid = (is_whole ? fit : go_on)(given.buf, k, n, width, out.buf);
    return laid < 0 ? NULL : PyLong_FromLongLong(laid);
}
