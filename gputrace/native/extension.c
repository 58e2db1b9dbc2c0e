/* The module `gputrace.native._extension`. Each job has a file of its own. */
#include "extension.h"

static PyMethodDef functions[] = {
    {"append_if_in_place", gputrace_append_if_in_place, METH_VARARGS, NULL},
    {"await_chain", gputrace_await_chain, METH_VARARGS, NULL},
    {"bind", gputrace_bind, METH_VARARGS, NULL},
    {"claim", gputrace_claim, METH_O, NULL},
    {"cut_spans", gputrace_cut_spans, METH_VARARGS, NULL},
    {"find_twin", gputrace_find_twin, METH_VARARGS, NULL},
    {"own_stack", gputrace_own_stack, METH_NOARGS, NULL},
    {"thread_stacks", gputrace_thread_stacks, METH_VARARGS, NULL},
    {"relay_signal_to", gputrace_relay_signal_to, METH_O, NULL},
    {"wait_for_signal", gputrace_wait_for_signal, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gputrace.native._extension", .m_size = -1, .m_methods = functions,
};

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}

PyMODINIT_FUNC PyInit__extension(void) {
    /* Python comes here again for the same file by another path. Filling the tables anew would break their owner. */
    static int has_begun;
    if (has_begun) return PyErr_Format(PyExc_ImportError, "another copy of gputrace in this process has it");
    has_begun = 1;
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &gputrace_event_calls) < 0) Py_CLEAR(module);
    if (module && add_type(module, &gputrace_span_encoder) < 0) Py_CLEAR(module);
    if (module && gputrace_prepare_twins(module) < 0) Py_CLEAR(module);
    if (module && PyModule_AddIntMacro(module, SOURCES_CHECKSUM) < 0) Py_CLEAR(module);
    return module;
}
