/* Bringing a growing trajectory's returns up to date. */
#include "arguments.h"

FUNCTION(discount) {
    Arguments a = {args, n_args, 0};
    const View rewards = READ(&a), returns = WRITTEN_TO(&a);
    const double gamma = next_number(&a);
    double now = next_number(&a), before = next_number(&a);
    const View gaps = a.left > 0 ? READ(&a) : (View){NULL, 0};
    if (a.has_failed) return NULL;
    if (rewards.len != returns.len || rewards.len % 4 || (gaps.buf && gaps.len != 2 * rewards.len) ||
        ((uintptr_t)rewards.buf | (uintptr_t)returns.buf) % 4)
        return none_unless_failed(fail("an array has the wrong size or alignment"));
    for (Py_ssize_t t = rewards.len / 4; t-- > 0 && now != before;) {
        const char *reward = (const char *)rewards.buf + 4 * t;
        const char *gap = gaps.buf ? (const char *)gaps.buf + 8 * t : NULL;
        now = discounted(reward, gamma, gap, now);
        before = discounted(reward, gamma, gap, before);
        ((float *)returns.buf)[t] = (float)now;
    }
    return Py_BuildValue("dd", now, before);
}
