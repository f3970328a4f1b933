/* Taking a part of a batch: its positions, and where their rows lie.
 *
 * Each loop here runs with no call, and so in registers, up to a position that is not usual.
 */
#include "part.h"

/* For a position that has all its steps. Its other rows have been set beforehand. */
static ALWAYS_INLINE void take_usual(Part *restrict part, int64_t i, const Position *p) {
    part->row[i] = p->row;
    part->number[i] = (int32_t)p->number;
    part->ending[i] = (int32_t)p->ending;
    part->rows[NEXT_STEP][i] = p->left > p->steps;
}

/* Takes a position of any kind. Says whether it is valid. */
static int take_any(Part *restrict part, int64_t i, Position p, int64_t width) {
    if ((uint64_t)p.count > (uint64_t)width || (uint64_t)p.count - (uint64_t)p.steps > 1 ||
        (uint64_t)(p.row | p.number | p.steps) >= MAX_ROW)
        return 0;
    p.number = least(p.number, INT32_MAX);
    take_usual(part, i, &p);
    part->rows[POSITIONS][i] = (int32_t)p.count;
    part->rows[STEPS][i] = (int32_t)p.steps;
    part->have_steps &= part->rows[FIRST][i] = p.steps > 0;
    part->rows[NEXT_STEP][i] &= part->rows[AFTER][i] = p.count > 0;
    part->are_full &= part->is_whole[i] = p.steps == width;
    return 1;
}

static int take_given(const Position *positions, int64_t width, Part *restrict part) {
    for (int64_t i = 0, n = part->n; i < n; i++) {
        for (; i < n; i++) {
            const Position p = positions[i];
            if ((p.count ^ width) | (p.steps ^ width) | p.number >> 31) break;
            take_usual(part, i, &p);
        }
        if (i < n && !take_any(part, i, positions[i], width)) return 0;
    }
    return 1;
}

static ALWAYS_INLINE int take_drawn(const Choice *choice, int are_rows, Part *restrict part) {
    const Index index = choice->draw.index;
    const int64_t n = part->n, width = choice->draw.length;
    const int64_t usual = has_usual(&index, are_rows) ? n : 0;
    int64_t entries[PART], items[PART];
    if (choose_group(choice, part->start, n, entries, items, part->weights)) return 0;
    Draw draw = choice->draw;
    for (int64_t i = 0; i < n; i++) {
        for (Position p; i < usual; i++) {
            if (!place_usual(&index, width, &p, entries[i], items[i], are_rows) || p.number >> 31)
                break;
            take_usual(part, i, &p);
        }
        Position p;
        if (i < n &&
            (place_one(&draw, &p, entries[i], items[i], are_rows) || !take_any(part, i, p, width)))
            return 0;
    }
    return 1;
}

/* Finds the rows of a position that is padding, or does not lie in the extent that was guessed. */
static int locate_any(const Columns *columns, Part *restrict part, int64_t i) {
    part->first[i] = part->after[i] = (Row){columns->bases, 0};
    if (!part->rows[POSITIONS][i]) return 1;
    const int64_t row = part->row[i];
    const Extent *e = part->extent[i] = extent_from(columns, part->extent[i], row);
    const Extent *last = e ? extent_near(columns, e, row + part->rows[STEPS][i]) : NULL;
    if (!last) return 0;
    part->first[i] = row_in(columns, e, row);
    part->after[i] = row_in(columns, last, row + part->rows[STEPS][i]);
    part->are_whole &= part->is_whole[i] &= e == last;
    return 1;
}

static int locate(const Columns *given, Part *restrict part) {
    const Columns columns = *given;
    const int64_t n = part->n;
    for (int64_t i = 0; i < n; i++) { /* By itself, so that these waits for memory overlap. */
        PREFETCH(part->extent[i] = guess_extent(&columns, part->row[i]));
        PREFETCH(part->extent[i] + 1);
    }
    for (int64_t i = 0; i < n; i++) {
        for (; i < n; i++) {
            const int64_t row = part->row[i];
            const Extent *e = part->extent[i] + (part->extent[i][1].first <= row);
            const uint64_t skip = (uint64_t)row - (uint64_t)e->first;
            const uint64_t steps = (uint32_t)part->rows[STEPS][i], rows = (uint64_t)e->rows;
            if (skip >= rows || skip + steps >= rows) break;
            const Row first = part->first[i] = row_in(&columns, part->extent[i] = e, row);
            part->after[i] = (Row){first.bases, first.at + steps};
        }
        if (i < n && !locate_any(given, part, i)) return 0;
    }
    return 1;
}

/* Sets `at`, and says whether each position has room up to the next. */
static int find_begins(const Batch *batch, Part *restrict part) {
    const uint64_t end = begin_of(batch, batch->n), width = (uint64_t)batch->plan->width;
    uint64_t at = begin_of(batch, part->start);
    int is_valid = at <= end;
    part->at[0] = (int64_t)at;
    for (int64_t i = 0, n = part->n, start = part->start; i < n; i++) {
        const uint64_t next = begin_of(batch, start + i + 1);
        is_valid &= (next <= end) & (next >= at + (uint64_t)part->rows[POSITIONS][i]);
        if (next - at != width) part->is_whole[i] = part->are_full = 0;
        part->at[i + 1] = (int64_t)(at = next);
    }
    return is_valid;
}

int take_part(const Batch *batch, int64_t start, int64_t n, Part *restrict part) {
    const int64_t width = batch->plan->width;
    part->start = start, part->n = n, part->are_whole = part->are_full = part->have_steps = 1;
    for (int64_t i = 0; i < n; i++) {
        part->rows[POSITIONS][i] = part->rows[STEPS][i] = (int32_t)width;
        part->rows[FIRST][i] = part->rows[AFTER][i] = part->is_whole[i] = 1;
    }
    const int is_taken = batch->positions ? take_given(batch->positions + start, width, part)
                         : batch->choice->odds->by == BY_MASS ? take_drawn(batch->choice, 1, part)
                                                              : take_drawn(batch->choice, 0, part);
    const int is_valid = is_taken && locate(batch->columns, part) &&
                         (!batch->plan->has_slices || find_begins(batch, part));
    part->are_whole &= part->are_full;
    return is_valid;
}
