/* Bringing a growing trajectory's returns up to date. */
#include "common.h"

PyObject *rltask_discount(PyObject *self, PyObject *args) {
    (void)self;
    Py_buffer rewards, returns;
    double gamma, now, before;
    if (!PyArg_ParseTuple(args, "y*w*ddd", &rewards, &returns, &gamma, &now, &before)) return NULL;
    int fits = rewards.len == returns.len && rewards.len % 4 == 0 &&
                   ((uintptr_t)rewards.buf | (uintptr_t)returns.buf) % 4 == 0;
    for (Py_ssize_t t = fits ? rewards.len / 4 : 0; t-- > 0 && now != before;) {
        double reward = ((const float *)rewards.buf)[t];
        now = add_product(reward, gamma, now);
        before = add_product(reward, gamma, before);
        ((float *)returns.buf)[t] = (float)now;
    }
    PyBuffer_Release(&rewards);
    PyBuffer_Release(&returns);
    if (fits) return Py_BuildValue("dd", now, before);
    fail("an array has the wrong size or alignment");
    return NULL;
}
