/* The extension module rltask.kernel._native. */
#define IMPORTS_NUMPY
#include "common.h"

#define METHOD(name) \
    {#name, (PyCFunction)(void (*)(void))rltask_##name, METH_FASTCALL, "See fallback." #name "."},

static PyMethodDef methods[] = {EACH_FUNCTION(METHOD){NULL, NULL, 0, NULL}};

/* It has no Py_mod_gil slot, so free-threaded Python turns the GIL on to import it. It needs that:
 * it borrows items from its callers' lists and dicts, and tells a free buffer by its references. */
static struct PyModuleDef module = {
    PyModuleDef_HEAD_INIT, .m_name = "rltask.kernel._native", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    return PyArray_ImportNumPyAPI() < 0 ? NULL : PyModuleDef_Init(&module);
}
