/* `bind`, which fills the tables of bound.h for the copy of gputrace that has made its `claim`, and `find_twin`. */
#include "slots.h"
#include "timer.h"

struct Bound bound;
struct Offsets offsets;
struct Names names;

#define OBJECT_ROW(name) {#name, &bound.name},
#define SLOT_ROW(kind, name) {#kind, #name, &offsets.kind##_##name},
#define NAME_ROW(name) {#name, &names.name},

static const struct { const char *name; PyObject **object; } objects[] = {BOUND_OBJECTS(OBJECT_ROW)},
                                                             texts[] = {NAMES(NAME_ROW)};
static const struct { const char *kind, *name; Py_ssize_t *offset; } slots[] = {BOUND_SLOTS(SLOT_ROW)};

#define TABLES(X) X(record) X(group) X(gap) \
    X(timeline) X(timer) X(poller) X(device) X(phase) X(detail) X(item) X(consumer) X(claim) X(tracking) \
    X(span) X(stage) X(exec) X(start) X(call) X(site) X(task) X(block) X(iteration)
#define DECLARE_TABLE(name) extern PyMethodDef gputrace_##name##_twins[];
#define TABLE_ROW(name) gputrace_##name##_twins,
TABLES(DECLARE_TABLE)
static PyMethodDef *const tables[] = {TABLES(TABLE_ROW)};

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    return (*type = (PyTypeObject *)PyType_FromSpec(spec)) ? PyModule_AddType(module, *type) : -1;
}

int gputrace_prepare_twins(PyObject *module) {
    for (Py_ssize_t at = 0; at < COUNT(objects); at++) assign(objects[at].object, Py_None);
    for (Py_ssize_t at = 0; at < COUNT(texts); at++)
        TRY(give(texts[at].object, PyUnicode_InternFromString(texts[at].name)));
    TRY(give(&bound.empty, PyTuple_New(0)));
    TRY(give(&bound.any_model, PyUnicode_InternFromString("*")));
    TRY(give(&bound.zero, PyLong_FromLong(0)));
    TRY(give(&bound.one, PyLong_FromLong(1)));
    TRY(add_type(module, &gputrace_span_spec, &gputrace_span_fields));
    TRY(add_type(module, &gputrace_exec_block_spec, &gputrace_exec_block));
    return add_type(module, &gputrace_interval_spec, &gputrace_interval);
}

static int find_slot(PyObject *kind, const char *name, Py_ssize_t *offset) {
    Slot found = PyType_Check(kind) ? slot_named((PyTypeObject *)kind, name) : (wrong_type("a class"), -1);
    if (found >= 0) *offset = found;
    return found < 0 ? -1 : 0;
}

/* Whether the twins can use an object as they do without a test of their own. */
static bool suits(PyObject **place, PyObject *object) {
    if (place == &bound.Span)
        return PyType_Check(object) && PyType_IsSubtype((PyTypeObject *)object, gputrace_span_fields);
    return place != &bound.buffer || IS(object, Buffer);
}

PyObject *gputrace_claim(PyObject *Py_UNUSED(module), PyObject *claimant) {
    static PyObject *first;
    if (!first) first = Py_NewRef(claimant);
    return PyBool_FromLong(first == claimant);
}

PyObject *gputrace_bind(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *object;
    if (!PyArg_ParseTuple(args, "sO", &name, &object)) return NULL;
    for (Py_ssize_t at = 0; at < COUNT(slots); at++)
        if (!strcmp(slots[at].kind, name) && find_slot(object, slots[at].name, slots[at].offset) < 0) return NULL;
    for (Py_ssize_t at = 0; at < COUNT(objects); at++) {
        if (strcmp(objects[at].name, name) || !suits(objects[at].object, object)) continue;
        *objects[at].object = Py_NewRef(object); /* an earlier one is never released, so the twins may borrow them */
        return Py_NewRef(Py_None);
    }
    return PyErr_Format(PyExc_ValueError, "the extension has no use for %R as %s", object, name);
}

/* A function, or with a class as its owner, a method. */
PyObject *gputrace_find_twin(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "sO", &name, &owner)) return NULL;
    for (Py_ssize_t at = 0; at < COUNT(tables); at++)
        for (PyMethodDef *row = tables[at]; row->ml_name; row++) {
            if (strcmp(row->ml_name, name)) continue;
            return PyType_Check(owner) ? PyDescr_NewMethod((PyTypeObject *)owner, row)
                                       : PyCFunction_NewEx(row, NULL, owner);
        }
    return PyErr_Format(PyExc_ValueError, "the extension has no twin of %s; build it again", name);
}
