/* The extension module rltask.store._native. */
#include "common.h"

static PyMethodDef methods[] = {
    {"attach", rltask_attach, METH_VARARGS, "See twin.attach."},
    {"gather", rltask_gather, METH_VARARGS, "See twin.gather."},
    {"write", rltask_write, METH_VARARGS, "See twin.write."},
    {"evict", rltask_evict, METH_VARARGS, "See twin.evict."},
    {"weigh", rltask_weigh, METH_VARARGS, "See twin.weigh."},
    {"place", rltask_place, METH_VARARGS, "See twin.place."},
    {"assign", rltask_assign, METH_VARARGS, "See twin.assign."},
    {"descend", rltask_descend, METH_VARARGS, "See twin.descend."},
    {"discount", rltask_discount, METH_VARARGS, "See twin.discount."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "rltask.store._native", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
