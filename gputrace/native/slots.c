/* Find a slot by its name, so that a class may gain or reorder fields with no change here. */
#include "slots.h"

#include <string.h>
#include <structmember.h>

Slot slot_named(PyTypeObject *type, const char *name) {
    for (PyTypeObject *base = type; base; base = PyType_GetSlot(base, Py_tp_base)) {
        for (PyMemberDef *member = PyType_GetSlot(base, Py_tp_members); member && member->name; member++) {
            if (!strcmp(member->name, name) && (member->type == T_OBJECT_EX || member->type == T_OBJECT))
                return member->offset;
        }
    }
    PyErr_Format(PyExc_TypeError, "%R has no slot called %s", type, name);
    return -1;
}
