/* What the twins share. A twin is a C function that takes the place of the Python one of the same name, which is marked
 * `@twin` and is its reference. It follows the usual course of a task, and calls Python for the rest.
 *
 * A call into Python, a release, and on 3.11 an allocation can each run any code, on any thread. So whatever is used
 * across one of them is OWNED, and a stage is tested and changed with none of them in between. */
#ifndef GPUTRACE_TWINS_H
#define GPUTRACE_TWINS_H

#include "extension.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "bound.h"

#pragma GCC visibility push(hidden)

#define OBJECT(pointer) ((PyObject *)(pointer))
#define BOOL(condition) ((condition) ? Py_True : Py_False)
#define COUNT(array) ((Py_ssize_t)(sizeof(array) / sizeof *(array)))

/* Marks a variable that holds a reference, or NULL, until the end of its block. */
#ifdef __EXCEPTIONS
#error "Build with -fno-exceptions, or a daemon thread that Python ends at exit releases these without the GIL."
#endif
#define OWNED __attribute__((cleanup(release_variable)))
static inline void release_variable(void *variable) {
    PyObject *object;
    memcpy(&object, variable, sizeof object);
    Py_XDECREF(object);
}

/* Pass on a failure, in a function that returns an int. */
#define TRY(call) do { if ((call) < 0) return -1; } while (0)

#define CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)
#define CALL_METHOD(...) PyObject_CallMethodObjArgs(__VA_ARGS__, NULL)

void *wrong_type(const char *expected); /* raises TypeError, and gives NULL */

/* The status of a call whose result is not wanted. */
static inline int done(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* The truth of a call's result, or -1. */
static inline int truth(PyObject *result) {
    int is_true = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return is_true;
}

static inline PyObject *none_unless_failed(int status) { return status < 0 ? NULL : Py_NewRef(Py_None); }
static inline PyObject *bool_unless_failed(int status) { return status < 0 ? NULL : Py_NewRef(BOOL(status)); }

/* Put a new reference in a field, or pass on the failure that NULL stands for. */
static inline int give(PyObject **field, PyObject *value) {
    if (!value) return -1;
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
    return 0;
}

static inline void assign(PyObject **field, PyObject *value) { give(field, Py_NewRef(value)); }

/* Put a new reference in a new tuple. */
static inline int set_item(PyObject *tuple, Py_ssize_t at, PyObject *item) {
    return item ? PyTuple_SetItem(tuple, at, item) : -1;
}

/* A list of one new reference. */
static inline PyObject *list_of(PyObject *item) {
    OWNED PyObject *owned = item, *list = item ? PyList_New(1) : NULL;
    return list && PyList_SetItem(list, 0, Py_NewRef(owned)) == 0 ? Py_NewRef(list) : NULL;
}

/* A slot of an instance of a bound class. It reads as None while it is unset. */
#define SLOT(object, kind, name) ((PyObject **)((char *)(object) + offsets.kind##_##name))
#define GET(object, kind, name) (*SLOT(object, kind, name) ? *SLOT(object, kind, name) : Py_None)
#define READ(object, kind, name, number) TRY(read_integer(GET(object, kind, name), number))
#define WRITE(object, kind, name, number) TRY(give(SLOT(object, kind, name), PyLong_FromLongLong(number)))
#define IS(object, kind) PyObject_TypeCheck(object, (PyTypeObject *)bound.kind)
#define EXPECT(object, kind) do { if (!IS(object, kind)) return wrong_type("a " #kind), -1; } while (0)

static inline bool is_text(PyObject *object, PyObject *text) {
    return object == text || (PyUnicode_CheckExact(object) && !PyUnicode_Compare(object, text));
}

/* Whether it is None or an empty tuple, the two defaults of a field that may hold a collection. */
static inline bool is_unset(PyObject *object) { return object == Py_None || object == bound.empty; }

static inline int64_t monotonic_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* The `monotonic_ns` of gputrace/core/span.py. freezegun replaces that, and a span's stamps must be of one clock. */
static inline PyObject *span_clock(void) {
    PyObject *clock = PyDict_GetItemWithError(bound.span_globals, names.monotonic_ns);
    return clock || PyErr_Occurred() ? clock : wrong_type("a clock");
}

static inline PyObject *stamp_now(void) {
    OWNED PyObject *clock = Py_XNewRef(span_clock());
    if (!clock) return NULL;
    return PyCFunction_CheckExact(clock) ? PyLong_FromLongLong(monotonic_ns()) : PyObject_CallNoArgs(clock);
}

/* An exception that is put aside while a `finally` or an `except` block runs. */
typedef struct {
    PyObject *type, *value, *traceback;
} Raised;

Raised catch_raised(void);
int raise_again(Raised raised); /* gives -1 */
int ignore_raised(PyObject *type);
int handle_raised(PyObject *handler);

int check_room(void);
bool takes(Py_ssize_t count, Py_ssize_t least, Py_ssize_t most);
int read_integer(PyObject *number, int64_t *value);
int discard_key(PyObject *dict, PyObject *key);
PyObject *new_instance(PyObject *kind);
PyObject *new_named_tuple(PyObject *kind, PyObject *items);

/* A twin's definition, and a row for it in its file's table. Its arguments are all positional. */
#define UNUSED __attribute__((unused))
#define TWIN(name) static PyObject *twin_##name(PyObject *self UNUSED, PyObject *const *args UNUSED, Py_ssize_t count)
#define ROW(text, name) {text, (PyCFunction)(void (*)(void))twin_##name, METH_FASTCALL, NULL}
#define LAST_ROW {NULL, NULL, 0, NULL}

#pragma GCC visibility pop
#endif
