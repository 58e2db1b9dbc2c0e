/* The twins of what a program calls on the handle of a task, in gputrace/capture/task.py. */
#include "span.h"

PyObject *task_new(Span *span) {
    PyObject *task = new_instance(bound.Task);
    if (task) assign(SLOT(task, Task, _span), OBJECT(span));
    return task;
}

int task_begin_exec(PyObject *task, PyObject *stream, bool hold, Style style, Span **begun) {
    EXPECT(task, Task);
    OWNED PyObject *object = Py_NewRef(GET(task, Task, _span));
    if (object == Py_None) return 0;
    Span *span = as_span(object);
    int is_started = span ? span_start_exec(span) : -1;
    if (is_started <= 0) return is_started;
    assign(&span->handle, task);
    if (hold) TRY(span_keep_open(span, bound.HOLD));
    TRY(span_look_around(span));
    TRY(span_enter(span, stream, style.holds_executor, style.in_coroutine));
    *begun = (Span *)Py_NewRef(object);
    return 0;
}

TWIN(begin_exec) {
    Span *span = NULL;
    int hold = takes(count, 5, 5) ? PyObject_IsTrue(args[2]) : -1;
    if (hold < 0 || task_begin_exec(args[0], args[1], hold, (Style){args[3] == Py_True, args[4] == Py_True}, &span) < 0)
        return NULL;
    return span ? OBJECT(span) : Py_NewRef(Py_None);
}

TWIN(handle_of) {
    Span *span = takes(count, 1, 1) ? as_span(args[0]) : NULL;
    if (!span || (span->handle == Py_None && give(&span->handle, task_new(span)) < 0)) return NULL;
    return Py_NewRef(span->handle);
}

/* Whether only the program can end it: it is in its queue, or is held. */
static bool needs_handle(Span *span) {
    if (span->stage >= SENT) return false;
    return span->stage == QUEUED || (PySet_CheckExact(span->waits) && PySet_Contains(span->waits, bound.HOLD) > 0);
}

TWIN(finalise_task) {
    if (!takes(count, 0, 0)) return NULL;
    OWNED PyObject *span = Py_NewRef(IS(self, Task) ? GET(self, Task, _span) : Py_None);
    if (!is_span(span) || !needs_handle((Span *)span)) return Py_NewRef(Py_None);
    if (done(CALL_METHOD(self, names._give_up)) == 0) return Py_NewRef(Py_None);
    if (ignore_raised(PyExc_RecursionError) < 0) return NULL;
    /* Enqueueing takes less stack than Python's way to abandon. */
    return none_unless_failed(span_abandon_if_queued((Span *)span) < 0 ? ignore_raised(PyExc_RecursionError) : 0);
}

PyMethodDef gputrace_task_twins[] = {
    ROW("begin_exec", begin_exec), ROW("handle_of", handle_of), ROW("Task.__del__", finalise_task), LAST_ROW,
};
