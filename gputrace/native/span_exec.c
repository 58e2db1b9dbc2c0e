/* The twins of `Span.enter` and `Span.leave` in gputrace/core/span.py. */
#include "span.h"

/* The stable ABI has no functions for context variables, so these are the variable's own methods. */
PyObject *get_innermost(void) { return PyObject_CallNoArgs(bound.get_innermost); }

/* On 3.11 a collection can start inside a function of `contextvars`, and a finaliser that traces would free the mapping
 * that it has borrowed. They run no Python code themselves, so no other thread can find the collector off. */
static PyObject *call_uncollected(PyObject *method, PyObject *argument) {
    int was_enabled = Py_Version < 0x030C0000 && PyGC_Disable();
    PyObject *result = CALL(method, argument);
    if (was_enabled) PyGC_Enable();
    return result;
}

/* `observer.method(span, ...)` for each observer. A NULL `stream` ends the arguments. */
static int tell_observers(PyObject *method, Span *span, PyObject *stream, bool in_coroutine) {
    for (Py_ssize_t at = 0; at < PyList_Size(bound.observers_everywhere); at++) {
        OWNED PyObject *observer = Py_NewRef(PyList_GetItem(bound.observers_everywhere, at));
        if (observer == bound.device_observer)
            TRY(stream ? device_on_start(span, stream, in_coroutine) : device_on_end(span));
        else TRY(done(CALL_METHOD(observer, method, span, stream, BOOL(in_coroutine))));
    }
    return PyErr_Occurred() ? -1 : 0;
}

static int has_executor(PyObject *other, PyObject *executor) {
    if (other == Py_None) return 0;
    if (!as_span(other)) return -1;
    OWNED PyObject *its_own = Py_NewRef(((Span *)other)->executor);
    return PyObject_RichCompareBool(its_own, executor, Py_EQ);
}

static int hold_executor(Span *span, PyObject *worker, PyObject *executor) {
    int is_inside = 0;
    if (GET(worker, Worker, holder) == Py_None) assign(SLOT(worker, Worker, holder), OBJECT(span));
    else if (!(is_inside = has_executor(GET(worker, Worker, holder), executor)))
        is_inside = has_executor(span->outer, executor);
    span->outermost |= !is_inside;
    return is_inside < 0 ? -1 : 0;
}

static int begin(Span *span, PyObject *worker, PyObject *executor, PyObject *stream, bool in_coroutine) {
    TRY(PyDict_SetItem(bound.running, OBJECT(span), Py_None));
    if (span->holds_executor == Py_True) TRY(hold_executor(span, worker, executor));
    TRY(give(&span->token, call_uncollected(bound.set_innermost, OBJECT(span))));
    TRY(give(&span->started_ns, stamp_now()));
    if (PyDict_Size(bound.observers_of_thread)) TRY(done(CALL(bound.tell_thread, span, stream)));
    return tell_observers(names.on_start, span, stream, in_coroutine);
}

/* Leave a span with the exception that has been raised, and raise that again. */
int span_leave_raising(Span *span) {
    Raised raised = catch_raised();
    if (span_leave(span, raised.value) < 0) PyErr_Clear();
    return raise_again(raised);
}

int span_enter(Span *span, PyObject *stream, bool holds_executor, bool in_coroutine) {
    if (span->stage == QUEUED) span->stage = RUNNING;
    OWNED PyObject *current = PyObject_GetAttr(bound.this_thread, names.current);
    PyObject *worker = current ? PyTuple_GetItem(current, 1) : NULL;
    if (!worker) return -1;
    EXPECT(worker, Worker);
    assign(&span->worker, worker);
    EXPECT(span->site, Site);
    PyObject *named = GET(span->site, Site, executor);
    bool is_named = named != Py_None && !(PyUnicode_CheckExact(named) && !PyUnicode_GetLength(named));
    OWNED PyObject *executor = is_named ? Py_NewRef(named) : PyObject_GetAttr(PyTuple_GetItem(current, 0), names._name);
    if (!executor) return -1;
    assign(&span->executor, executor);
    assign(&span->holds_executor, BOOL(holds_executor));
    return begin(span, worker, executor, stream, in_coroutine) < 0 ? span_leave_raising(span) : 0;
}

static int stop_being_innermost(Span *span) {
    OWNED PyObject *scope = get_innermost(), *token = Py_NewRef(span->token);
    if (!scope) return -1;
    if (scope != OBJECT(span)) return done(CALL_METHOD(OBJECT(span), names.leave_scope));
    if (done(call_uncollected(bound.reset_innermost, token)) == 0) return 0;
    if (ignore_raised(PyExc_ValueError) < 0) TRY(ignore_raised(PyExc_TypeError));
    OWNED PyObject *outer = Py_NewRef(span->outer);
    return done(call_uncollected(bound.set_innermost, outer));
}

/* The start of an exec needs no Python frame, so the stack may have no room for one at its end either. */
static int note_error(Span *span, PyObject *error) {
    if (done(CALL_METHOD(OBJECT(span), names.note_error, error)) == 0) return 0;
    TRY(ignore_raised(PyExc_RecursionError));
    if (span->stage < SENT && is_text(span->result, names.ok))
        span->detailed = true, assign(&span->result, names.failed);
    return 0;
}

static int finish(Span *span) {
    TRY(span_stop_running(span));
    assign(&span->handle, Py_None);
    assign(&span->token, Py_None);
    return 0;
}

static int leave(Span *span, PyObject *error) {
    OWNED PyObject *now = stamp_now();
    if (!now) return -1;
    if (error != Py_None && PyErr_GivenExceptionMatches(error, PyExc_GeneratorExit)) TRY(done(CALL(bound.pin_context)));
    if (IS(span->worker, Worker) && GET(span->worker, Worker, holder) == OBJECT(span))
        assign(SLOT(span->worker, Worker, holder), Py_None);
    TRY(stop_being_innermost(span));
    if (span->stage == RUNNING) {
        assign(&span->completed_ns, now);
        if (error != Py_None) TRY(note_error(span, error));
    }
    if (tell_observers(names.on_end, span, NULL, false) == 0) return finish(span);
    Raised raised = catch_raised();
    if (finish(span) < 0) PyErr_Clear();
    return raise_again(raised);
}

int span_leave(Span *span, PyObject *error) {
    return is_plain(span) ? leave(span, error) : done(CALL_METHOD(OBJECT(span), names.leave, error));
}

TWIN(enter) {
    if (!takes(count, 3, 3) || !as_span(self)) return NULL;
    return none_unless_failed(span_enter((Span *)self, args[0], args[1] == Py_True, args[2] == Py_True));
}

TWIN(leave) {
    if (!takes(count, 1, 2) || !as_span(self)) return NULL;
    return none_unless_failed(leave((Span *)self, args[0]));
}

TWIN(set_innermost) { return takes(count, 1, 1) ? call_uncollected(bound.set_innermost, args[0]) : NULL; }

TWIN(copy_context) { return takes(count, 0, 0) ? call_uncollected(bound.copy_context, NULL) : NULL; }

TWIN(reset_innermost) {
    OWNED PyObject *scope = takes(count, 1, 1) ? get_innermost() : NULL; /* so that it is not freed in mid-change */
    return scope ? call_uncollected(bound.reset_innermost, args[0]) : NULL;
}

PyMethodDef gputrace_exec_twins[] = {
    ROW("Span.enter", enter), ROW("Span.leave", leave), ROW("_copy_context", copy_context),
    ROW("set_innermost", set_innermost), ROW("reset_innermost", reset_innermost), LAST_ROW,
};
