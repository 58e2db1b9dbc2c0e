/* What the files of the extension share. It keeps to the stable ABI, so one build serves every supported Python. */
#ifndef GPUTRACE_EXTENSION_H
#define GPUTRACE_EXTENSION_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "immortals.h"

/* The headers of Python 3.12 take None to be immortal, but a build made with them must run on 3.11 too. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

int gputrace_prepare_twins(PyObject *module);
PyObject *gputrace_bind(PyObject *module, PyObject *args);
PyObject *gputrace_claim(PyObject *module, PyObject *claimant);
PyObject *gputrace_find_twin(PyObject *module, PyObject *args);
extern PyType_Spec gputrace_event_calls, gputrace_span_encoder;
PyObject *gputrace_append_if_in_place(PyObject *module, PyObject *args);
PyObject *gputrace_await_chain(PyObject *module, PyObject *args);
PyObject *gputrace_cut_spans(PyObject *module, PyObject *args);
PyObject *gputrace_own_stack(PyObject *module, PyObject *nothing);
PyObject *gputrace_thread_stacks(PyObject *module, PyObject *args);
PyObject *gputrace_relay_signal_to(PyObject *module, PyObject *address);
PyObject *gputrace_wait_for_signal(PyObject *module, PyObject *nothing);

#endif
