/* Leave the counts of immortal objects alone, as the headers before Python 3.14 do not on every later version.
 *
 * A build also runs on later versions, where the interpreter never takes back what the extension adds to the count of
 * None. With the headers of 3.11 the count would wrap after some twenty million tasks, and then on 3.14 `is None` gives
 * wrong answers. The test is the one in the headers of 3.12. */
#ifndef GPUTRACE_IMMORTALS_H
#define GPUTRACE_IMMORTALS_H
#if PY_VERSION_HEX < 0x030E0000 && SIZEOF_VOID_P == 8

static inline int is_mortal(PyObject *object) { return object && (int32_t)Py_REFCNT(object) >= 0; }

static inline PyObject *add_reference(PyObject *object) {
    if (is_mortal(object)) Py_INCREF(object);
    return object;
}

static inline void drop_reference(PyObject *object) {
    if (is_mortal(object)) Py_DECREF(object);
}

#undef Py_INCREF
#undef Py_XINCREF
#undef Py_NewRef
#undef Py_XNewRef
#undef Py_DECREF
#undef Py_XDECREF
#define Py_INCREF(object) ((void)add_reference((PyObject *)(object)))
#define Py_XINCREF Py_INCREF
#define Py_NewRef(object) add_reference((PyObject *)(object))
#define Py_XNewRef Py_NewRef
#define Py_DECREF(object) drop_reference((PyObject *)(object))
#define Py_XDECREF Py_DECREF

#endif
#endif
