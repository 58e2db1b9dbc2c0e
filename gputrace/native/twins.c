/* The functions of twins.h. */
#include "twins.h"

enum { CALLS_TO_END = 4 };

Raised catch_raised(void) {
    Raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    PyErr_NormalizeException(&raised.type, &raised.value, &raised.traceback);
    return raised;
}

int raise_again(Raised raised) {
    PyErr_Restore(raised.type, raised.value, raised.traceback);
    return -1;
}

/* Clear the exception if it is of this type. */
int ignore_raised(PyObject *type) {
    if (!PyErr_ExceptionMatches(type)) return -1;
    PyErr_Clear();
    return 0;
}

/* Catch the exception, and call `handler` with it. */
int handle_raised(PyObject *handler) {
    Raised raised = catch_raised();
    OWNED PyObject *type = raised.type, *error = raised.value, *traceback = raised.traceback;
    if (traceback) TRY(PyException_SetTraceback(error, traceback));
    return done(CALL(handler, error));
}

/* Raise RecursionError now, unless the calls that end an exec will fit. On 3.11 those in C count toward the limit. */
int check_room(void) {
    int entered = 0;
    while (entered < CALLS_TO_END && !Py_EnterRecursiveCall("")) entered++;
    for (int left = 0; left < entered; left++) Py_LeaveRecursiveCall();
    return entered < CALLS_TO_END ? -1 : 0;
}

void *wrong_type(const char *expected) { return PyErr_Format(PyExc_TypeError, "expected %s", expected); }

bool takes(Py_ssize_t count, Py_ssize_t least, Py_ssize_t most) {
    if (least <= count && count <= most) return true;
    PyErr_Format(PyExc_TypeError, "expected from %zd to %zd arguments, and got %zd", least, most, count);
    return false;
}

/* It takes only an int, so it runs no Python code. */
int read_integer(PyObject *number, int64_t *value) {
    if (!PyLong_CheckExact(number) && !PyLong_Check(number)) return wrong_type("an int"), -1;
    *value = PyLong_AsLongLong(number);
    return *value == -1 && PyErr_Occurred() ? -1 : 0;
}

/* `dict.pop(key, None)` */
int discard_key(PyObject *dict, PyObject *key) {
    return PyDict_DelItem(dict, key) < 0 ? ignore_raised(PyExc_KeyError) : 0;
}

/* `object.__new__(kind)`, for a bound class. */
PyObject *new_instance(PyObject *kind) {
    return PyType_Check(kind) ? PyType_GenericAlloc((PyTypeObject *)kind, 0) : wrong_type("a class");
}

/* `tuple.__new__(kind, items)`. It takes over the reference to `items`, which may be NULL.
 * The collector stops following a plain tuple of numbers and texts by itself, but never one of a subclass. */
PyObject *new_named_tuple(PyObject *kind, PyObject *items) {
    OWNED PyObject *arguments = items ? PyTuple_Pack(1, items) : NULL;
    Py_XDECREF(items);
    if (!arguments) return NULL;
    if (!PyType_Check(kind) || !PyType_IsSubtype((PyTypeObject *)kind, &PyTuple_Type))
        return wrong_type("a tuple's class");
    PyObject *made = ((newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new))((PyTypeObject *)kind, arguments, NULL);
    bool is_atomic = made != NULL;
    for (Py_ssize_t at = 0; is_atomic && at < PyTuple_Size(made); at++)
        is_atomic = !PyType_HasFeature(Py_TYPE(PyTuple_GetItem(made, at)), Py_TPFLAGS_HAVE_GC);
    if (is_atomic) PyObject_GC_UnTrack(made);
    return made;
}
