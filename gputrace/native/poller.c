/* The twin of `Poller._deliver_each` in gputrace/capture/poller.py, and the usual course of `expect` and `attend`. */
#include "timer.h"

int poller_expect(PyObject *ticket, PyObject *callback) {
    EXPECT(bound.poller, Poller);
    return PyDict_SetItem(GET(bound.poller, Poller, _callbacks), ticket, callback);
}

/* Call `attend`, unless the thread is awake, on time, and has too little to be woken for. */
int poller_attend(void) {
    int64_t wake_at;
    PyObject *poller = bound.poller;
    EXPECT(poller, Poller);
    READ(poller, Poller, _wake_at, &wake_at);
    PyObject *due = GET(poller, Poller, _due);
    bool is_late =
        !PyFloat_CheckExact(due) || monotonic_ns() / 1e9 > PyFloat_AsDouble(due) + PyFloat_AsDouble(bound.STARVED_S);
    if (!is_late && GET(poller, Poller, _is_asleep) == Py_False
        && PyDict_Size(GET(poller, Poller, _callbacks)) != wake_at)
        return PyErr_Occurred() ? -1 : 0;
    return done(CALL_METHOD(poller, names.attend, Py_False));
}

static int deliver(PyObject *poller, PyObject *ticket, PyObject *value) {
    OWNED PyObject *callbacks = Py_NewRef(GET(poller, Poller, _callbacks)),
                   *prompt = Py_NewRef(GET(poller, Poller, _prompt));
    OWNED PyObject *conditions = Py_NewRef(GET(poller, Poller, _conditions));
    OWNED PyObject *callback = Py_XNewRef(PyDict_GetItemWithError(callbacks, ticket));
    if (callback) TRY(PyDict_DelItem(callbacks, ticket));
    else if (PyErr_Occurred()) return -1;
    TRY(PySet_Discard(prompt, ticket));
    if (PyDict_Size(conditions)) TRY(discard_key(conditions, ticket));
    if (!callback || done(CALL(callback, value)) == 0) return 0;
    if (!PyErr_ExceptionMatches(PyExc_Exception) && !PyErr_ExceptionMatches(PyExc_SystemExit)) return -1;
    return handle_raised(bound.report_raised);
}

static int deliver_each(PyObject *poller, PyObject *finished) {
    EXPECT(poller, Poller);
    OWNED PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    for (Py_ssize_t at = 0; thread && at < PyList_Size(finished); at++) {
        OWNED PyObject *outcome = Py_NewRef(PyList_GetItem(finished, at));
        PyObject *value = PyTuple_GetItem(outcome, 1), *ticket = value ? PyTuple_GetItem(outcome, 0) : NULL;
        if (!ticket) return -1;
        TRY(give(SLOT(poller, Poller, _delivering), PyTuple_Pack(2, ticket, thread)));
        TRY(deliver(poller, ticket, value));
        assign(SLOT(poller, Poller, _delivering), Py_None);
    }
    return PyErr_Occurred() ? -1 : 0;
}

TWIN(deliver_each) { return takes(count, 1, 1) ? none_unless_failed(deliver_each(self, args[0])) : NULL; }

PyMethodDef gputrace_poller_twins[] = {ROW("Poller._deliver_each", deliver_each), LAST_ROW};
