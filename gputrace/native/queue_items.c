/* The twin of `key_of` in gputrace/queue_waits/items.py, and `DequeuedItem.__init__` and `look_inside` from there. */
#include "queue_waits.h"

enum { MOST_PARTS = 8, LONGEST_TAG = 64 };
enum { IS_WEAK = 1, IS_TASK = 2, IS_FUTURE = 4, IS_ARRAY = 8 };

static int traits_of(PyObject *object) {
    int64_t traits;
    PyObject *kind = OBJECT(Py_TYPE(object)), *known = PyDict_GetItemWithError(bound.known_traits, kind);
    OWNED PyObject *found = known ? Py_NewRef(known) : PyErr_Occurred() ? NULL : CALL(bound.traits_of, kind);
    TRY(found ? read_integer(found, &traits) : -1);
    return (int)traits;
}

static bool is_scalar(PyObject *item) {
    return PyUnicode_CheckExact(item) || PyLong_CheckExact(item) || PyFloat_CheckExact(item)
           || PyBytes_CheckExact(item);
}

static PyObject *key_of(PyObject *item) {
    if (PyTuple_CheckExact(item)) {
        Py_ssize_t count = Py_MIN(PyTuple_Size(item), MOST_PARTS);
        OWNED PyObject *key = PyTuple_New(count);
        for (Py_ssize_t at = 0; key && at < count; at++)
            if (set_item(key, at, PyLong_FromVoidPtr(PyTuple_GetItem(item, at))) < 0) return NULL;
        return Py_XNewRef(key);
    }
    OWNED PyObject *address = PyLong_FromVoidPtr(item), *sign = NULL;
    PyObject *first = Py_None, *kind = OBJECT(Py_TYPE(item));
    if (!address) return NULL;
    if (PyDict_CheckExact(item)) PyDict_Next(item, &(Py_ssize_t){0}, &first, NULL);
    else if (has_items(item)) first = PyList_GetItem(item, 0);
    if (PyDict_CheckExact(item) || PyList_CheckExact(item)) sign = PyLong_FromVoidPtr(first);
    else if (is_scalar(item))
        sign = PyLong_FromSsize_t(PyBytes_CheckExact(item) ? PyBytes_Size(item) : PyObject_Hash(item));
    else return PyTuple_Pack(2, address, kind);
    return sign ? PyTuple_Pack(3, address, kind, sign) : NULL;
}

static int says_stop(PyObject *item) {
    if (PyUnicode_CheckExact(item) || PyLong_CheckExact(item)) return truth(CALL(bound.says_stop, item));
    if (!PyTuple_CheckExact(item)) return 0;
    for (Py_ssize_t at = 0; at < PyTuple_Size(item); at++)
        if (PyTuple_GetItem(item, at) != Py_None) return 0;
    return 1;
}

static int fill(PyObject *taken, PyObject *item, PyObject *state, PyObject *stamp) {
#define FIELD(name) SLOT(taken, DequeuedItem, name)
    TRY(give(FIELD(dequeued_ns), stamp_now()));
    int traits = traits_of(item), is_stop = traits < 0 ? -1 : says_stop(item);
    TRY(is_stop);
    TRY(give(FIELD(address), PyLong_FromVoidPtr(item)));
    TRY(give(FIELD(key), key_of(item)));
    TRY(give(FIELD(itself), traits & IS_WEAK ? PyWeakref_NewRef(item, NULL) : Py_NewRef(Py_None)));
    TRY(give(FIELD(parts), PyList_New(0)));
    TRY(give(FIELD(tags), PyList_New(0)));
    assign(FIELD(kind), OBJECT(Py_TYPE(item)));
    assign(FIELD(queue_state), state);
    assign(FIELD(stamp), stamp);
    assign(FIELD(futures), bound.empty);
    assign(FIELD(rows), Py_None);
    assign(FIELD(left_over), Py_False);
    assign(FIELD(is_result), Py_False);
    assign(FIELD(acknowledged), Py_False);
    assign(FIELD(says_stop), BOOL(is_stop));
    return 0;
}

PyObject *item_new(PyObject *item, PyObject *state, PyObject *stamp) {
    OWNED PyObject *taken = new_instance(bound.DequeuedItem);
    return !taken || fill(taken, item, state, stamp) < 0 ? NULL : Py_NewRef(taken);
}

/* A list or a tuple of our own. */
static PyObject *parts_of(PyObject *item) {
    if (PyTuple_CheckExact(item) || PyList_CheckExact(item)) return PySequence_GetSlice(item, 0, MOST_PARTS);
    OWNED PyObject *parts = PyList_New(0);
    PyObject *part;
    if (parts && PyDict_CheckExact(item)) {
        for (Py_ssize_t at = 0; PyList_Size(parts) < MOST_PARTS && PyDict_Next(item, &at, NULL, &part);)
            if (PyList_Append(parts, part) < 0) return NULL;
        return Py_NewRef(parts);
    }
    OWNED PyObject *referents = parts ? CALL(bound.get_referents, item) : NULL;
    if (!referents) return NULL;
    for (Py_ssize_t at = 0; at < Py_MIN(PyList_Size(referents), MOST_PARTS + 1); at++)
        if ((part = PyList_GetItem(referents, at)) != OBJECT(Py_TYPE(item)) && PyList_Append(parts, part) < 0)
            return NULL;
    bool is_namespace = PyList_Size(parts) == 1 && PyDict_CheckExact(PyList_GetItem(parts, 0));
    return is_namespace ? parts_of(PyList_GetItem(parts, 0)) : Py_NewRef(parts);
}

/* Gives 1 if the part is a task. */
static int note_part(PyObject *taken, PyObject *part) {
    if (PyUnicode_CheckExact(part))
        return PyUnicode_GetLength(part) <= LONGEST_TAG ? PyList_Append(*FIELD(tags), part) : 0;
    int traits = traits_of(part);
    if (traits < 0 || traits & IS_TASK || !(traits & IS_WEAK)) return traits < 0 ? -1 : (traits & IS_TASK) != 0;
    OWNED PyObject *weak = PyWeakref_NewRef(part, NULL);
    TRY(weak ? PyList_Append(*FIELD(parts), weak) : -1);
    if (traits & IS_FUTURE) {
        OWNED PyObject *more = PyTuple_Pack(1, weak);
        return give(FIELD(futures), more ? PySequence_Concat(*FIELD(futures), more) : NULL);
    }
    return traits & IS_ARRAY && *FIELD(rows) == Py_None ? give(FIELD(rows), CALL(bound.rows_of, part)) : 0;
}

/* For what `item_new` has just made, which nothing else refers to yet. */
int item_look_inside(PyObject *taken, PyObject *item) {
    int traits = traits_of(item);
    if (traits < 0 || is_scalar(item)) return Py_MIN(traits, 0);
    if (traits & IS_ARRAY) return give(FIELD(rows), CALL(bound.rows_of, item));
    OWNED PyObject *parts = parts_of(item);
    if (!parts) return -1;
    for (Py_ssize_t at = 0; at < PySequence_Size(parts); at++) {
        OWNED PyObject *part = PySequence_GetItem(parts, at);
        int is_task = part ? note_part(taken, part) : -1;
        if (is_task) return is_task;
    }
    return (traits & IS_TASK) != 0;
}

int item_is_gone(PyObject *taken) {
    OWNED PyObject *weak = Py_NewRef(GET(taken, DequeuedItem, itself));
    if (weak == Py_None) return 0;
    OWNED PyObject *item = PyObject_CallNoArgs(weak);
    return item ? item == Py_None : -1;
}

/* Whether the object has the item's class and key, and the item is not gone. */
int item_is(PyObject *taken, PyObject *object) {
    if (OBJECT(Py_TYPE(object)) != GET(taken, DequeuedItem, kind)) return 0;
    OWNED PyObject *key = key_of(object), *known = Py_NewRef(GET(taken, DequeuedItem, key));
    int is_same = key ? PyObject_RichCompareBool(key, known, Py_EQ) : -1;
    int is_gone = is_same > 0 ? item_is_gone(taken) : 1;
    return is_same < 0 || is_gone < 0 ? -1 : !is_gone;
}

TWIN(key_of) { return takes(count, 1, 1) ? key_of(args[0]) : NULL; }

PyMethodDef gputrace_item_twins[] = {ROW("key_of", key_of), LAST_ROW};
