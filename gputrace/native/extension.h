/* What the files of the extension share. It keeps to the stable ABI, so one build serves every supported Python. */
#ifndef GPUTRACE_EXTENSION_H
#define GPUTRACE_EXTENSION_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

extern PyType_Spec gputrace_event_calls;

#endif
