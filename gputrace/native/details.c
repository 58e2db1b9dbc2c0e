/* The twins of `add_attributes` in gputrace/core/values.py and of `_size_of_attributes` in payload.py, and the usual
 * course of `add_details` in gputrace/capture/start.py. Whatever must be converted is left to Python. */
#include "span.h"

/* Whether it is a text that `label` would give back. */
static bool is_label(PyObject *value) {
    Py_ssize_t length = PyUnicode_CheckExact(value) ? PyUnicode_GetLength(value) : 0;
    if (!length || length > PyLong_AsSsize_t(bound.LONGEST_LABEL)) return false;
    for (Py_ssize_t at = 0; at < length; at++)
        if (PyUnicode_ReadChar(value, at) > 127) return false;
    return true;
}

static bool is_int64(PyObject *value, long long least) {
    int is_huge;
    return PyLong_CheckExact(value) && PyLong_AsLongLongAndOverflow(value, &is_huge) >= least && !is_huge;
}

static bool is_fit(PyObject *value) {
    if (PyFloat_CheckExact(value)) return __builtin_isfinite(PyFloat_AsDouble(value));
    return PyBool_Check(value) || is_int64(value, INT64_MIN) || is_label(value);
}

/* Gives 0, having changed nothing, unless each name is known and each value is fit as it is. */
static int add_unconverted(PyObject *into, PyObject *given) {
    PyObject *name, *value, *key;
    if (!PyDict_CheckExact(into) || !PyDict_CheckExact(given) || into == given) return 0;
    if (PyDict_Size(into) + PyDict_Size(given) > PyLong_AsSsize_t(bound.MOST_ATTRIBUTES)) return 0;
    for (Py_ssize_t at = 0; PyDict_Next(given, &at, &name, &value);)
        if (!PyUnicode_CheckExact(name) || !PyDict_GetItem(bound.attribute_keys, name) || !is_fit(value)) return 0;
    for (Py_ssize_t at = 0;
         PyDict_Next(given, &at, &name, &value) && (key = PyDict_GetItem(bound.attribute_keys, name));)
        TRY(PyDict_SetItem(into, key, value));
    return 1;
}

int span_add_details(Span *span, PyObject *action_id, PyObject *size, PyObject *attributes, PyObject *after) {
    bool are_fit = (action_id == Py_None || is_label(action_id)) && (size == Py_None || is_int64(size, 0));
    if (!are_fit || after != Py_None) return done(CALL(bound.add_details, span, action_id, size, attributes, after));
    span->detailed = true;
    if (action_id != Py_None) assign(&span->action_id, action_id);
    if (size != Py_None) assign(&span->size, size);
    return attributes == Py_None ? 0 : done(CALL_METHOD(OBJECT(span), names.add_attributes, attributes));
}

TWIN(add_attributes) {
    int is_added = takes(count, 2, 2) ? add_unconverted(args[0], args[1]) : -1;
    return is_added ? none_unless_failed(is_added) : CALL(bound.add_converted, args[0], args[1]);
}

static int add_size(PyObject *value, int64_t *total) {
    int64_t size;
    OWNED PyObject *number = CALL_METHOD(value, names.__sizeof__);
    TRY(number ? read_integer(number, &size) : -1);
    *total += size;
    return 0;
}

static int measure(PyObject *attributes, int64_t *total) {
    int64_t an_entry;
    PyObject *key, *found;
    TRY(read_integer(bound.AN_ENTRY, &an_entry));
    for (Py_ssize_t at = 0; PyDict_Next(attributes, &at, &key, &found);) {
        OWNED PyObject *value = Py_NewRef(found);
        Py_ssize_t length = PyUnicode_GetLength(key);
        TRY(length);
        *total += an_entry + length;
        TRY(add_size(value, total));
        for (Py_ssize_t each = 0; PyTuple_CheckExact(value) && each < PyTuple_Size(value); each++)
            TRY(add_size(PyTuple_GetItem(value, each), total));
    }
    return 0;
}

TWIN(size_of_attributes) {
    int64_t total = 0;
    return takes(count, 1, 1) && measure(args[0], &total) == 0 ? PyLong_FromLongLong(total) : NULL;
}

PyMethodDef gputrace_detail_twins[] = {
    ROW("add_attributes", add_attributes), ROW("_size_of_attributes", size_of_attributes), LAST_ROW,
};
