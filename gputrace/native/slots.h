/* The fields of objects whose classes are written in Python, read where `__slots__` put them. */
#ifndef GPUTRACE_SLOTS_H
#define GPUTRACE_SLOTS_H

#include "extension.h"

#include <stdbool.h>

#pragma GCC visibility push(hidden)

typedef Py_ssize_t Slot; /* an offset into the object */

/* The slot of that name in a class or its bases. Without one it returns -1 and raises TypeError. */
Slot slot_named(PyTypeObject *type, const char *name);

static inline PyObject **slot_place(PyObject *owner, Slot slot) { return (PyObject **)((char *)owner + slot); }

/* A borrowed reference, which lasts only until Python code may run. An empty slot reads as None. */
static inline PyObject *slot_value(PyObject *owner, Slot slot) {
    PyObject *value = *slot_place(owner, slot);
    return value ? value : Py_None;
}

/* Not as a tuple: on 3.11, making one from a list reads freed memory if a finaliser shortens the list meanwhile. */
static inline PyObject *copy_as_list(PyObject *items) { return PySequence_List(items); }

#pragma GCC visibility pop
#endif
