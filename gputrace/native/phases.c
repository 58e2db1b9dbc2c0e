/* The twins of the methods of `Phases`, in gputrace/capture/phases.py, that find a call's requests and their tasks. */
#include "span.h"

#define FIELD(name) Py_NewRef(GET(phases, Phases, name))

static int warn_of_raised(PyObject *phases, PyObject *method, PyObject *request) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    Raised raised = catch_raised();
    OWNED PyObject *type = raised.type, *error = raised.value, *traceback = raised.traceback;
    return done(CALL_METHOD(phases, method, error, request));
}

static int add_keyed(PyObject *phases, PyObject *requests, PyObject *request) {
    if (request == Py_None) return 0;
    OWNED PyObject *key_of = FIELD(_key), *key = CALL(key_of, request);
    if (!key || PyObject_Hash(key) == -1) return warn_of_raised(phases, names._warn_of_key, request);
    OWNED PyObject *pair = PyTuple_Pack(2, key, request);
    return pair ? PyList_Append(requests, pair) : -1;
}

static int add_requests(PyObject *phases, PyObject *requests, PyObject *const *call, int *are_several) {
    EXPECT(phases, Phases);
    OWNED PyObject *found = CALL(call[0], call[1], call[2]);
    if (!found) return warn_of_raised(phases, names._warn_of_finder, NULL);
    if (!(*are_several = PyList_Check(found))) return add_keyed(phases, requests, found);
    for (Py_ssize_t at = 0; at < PyList_Size(found); at++) {
        OWNED PyObject *request = Py_NewRef(PyList_GetItem(found, at));
        TRY(add_keyed(phases, requests, request));
    }
    return 0;
}

TWIN(requests) {
    int are_several = 0;
    OWNED PyObject *requests = takes(count, 3, 3) ? PyList_New(0) : NULL;
    if (!requests || add_requests(self, requests, args, &are_several) < 0) return NULL;
    return PyTuple_Pack(2, requests, BOOL(are_several));
}

/* A new reference to the task under a key, or to None. */
static PyObject *task_under(PyObject *phases, PyObject *key) {
    if (!IS(phases, Phases)) return wrong_type("a Phases");
    OWNED PyObject *tasks = FIELD(_tasks);
    PyObject *task = PyDict_GetItemWithError(tasks, key);
    return PyErr_Occurred() ? NULL : Py_NewRef(task ? task : Py_None);
}

TWIN(waiting) {
    OWNED PyObject *task = takes(count, 2, 2) ? task_under(self, args[0]) : NULL;
    if (!task) return NULL;
    PyObject *span = IS(task, Task) ? GET(task, Task, _span) : Py_None;
    if (is_span(span) && ((Span *)span)->stage < SENT) return Py_NewRef(task);
    return CALL_METHOD(self, names._start, args[0], args[1], Py_None);
}

TWIN(forget) {
    PyObject *phases = self;
    OWNED PyObject *task = takes(count, 2, 2) ? task_under(phases, args[0]) : NULL;
    if (task != args[1]) return task ? Py_NewRef(Py_None) : NULL;
    OWNED PyObject *tasks = FIELD(_tasks);
    return none_unless_failed(PyObject_DelItem(tasks, args[0]) < 0 ? ignore_raised(PyExc_KeyError) : 0);
}

PyMethodDef gputrace_phase_twins[] = {
    ROW("Phases._requests", requests), ROW("Phases._waiting", waiting), ROW("Phases._forget", forget), LAST_ROW,
};
