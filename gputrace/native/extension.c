/* The module `gputrace.native._extension`. Each job is a type in a file of its own. */
#include "extension.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gputrace.native._extension", .m_size = -1};

PyMODINIT_FUNC PyInit__extension(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&gputrace_event_calls) : NULL;
    if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
