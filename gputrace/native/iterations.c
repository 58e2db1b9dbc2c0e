/* The twins of what an engine does for each of an iteration's tasks, in gputrace/capture/iterations.py and task.py. */
#include "span.h"

TWIN(spans_if_all_traced) {
    Py_ssize_t length = takes(count, 1, 1) ? PyList_Size(args[0]) : -1;
    OWNED PyObject *spans = length < 0 ? NULL : PyList_New(length);
    for (Py_ssize_t at = 0; spans && at < length; at++) {
        PyObject *task = PyList_GetItem(args[0], at);
        if (!task) return NULL;
        if (OBJECT(Py_TYPE(task)) != bound.Task || GET(task, Task, _span) == Py_None) return Py_NewRef(Py_None);
        if (PyList_SetItem(spans, at, Py_NewRef(GET(task, Task, _span))) < 0) return NULL;
    }
    return Py_XNewRef(spans);
}

TWIN(not_iterating) {
    OWNED PyObject *found = takes(count, 1, 1) ? PyList_New(0) : NULL;
    Py_ssize_t length = found ? PyList_Size(args[0]) : -1;
    for (Py_ssize_t at = 0; at < length; at++) {
        Span *span = as_span(PyList_GetItem(args[0], at));
        if (!span || (!span->iterating && PyList_Append(found, OBJECT(span)) < 0)) return NULL;
    }
    return length < 0 ? NULL : Py_NewRef(found);
}

TWIN(are_counts) {
    Py_ssize_t length = takes(count, 1, 1) ? PyList_Size(args[0]) : -1;
    long long total = 0;
    for (Py_ssize_t at = 0; at < length; at++) {
        PyObject *item = PyList_GetItem(args[0], at);
        int is_huge;
        long long size = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &is_huge) : -1;
        if (size < 0 || __builtin_add_overflow(total, size, &total)) return Py_NewRef(Py_False);
    }
    return length < 0 ? NULL : Py_NewRef(Py_True);
}

/* `times.append(monotonic_ns())`, by way of an array of one. The method would make an int, and parse it twice. */
static int append_now(PyObject *times) {
    static Py_buffer one_time; /* never released, so its array stays where it is */
    if (!one_time.obj) TRY(PyObject_GetBuffer(bound.one_time, &one_time, PyBUF_WRITABLE));
    int64_t now_ns = monotonic_ns();
    memcpy(one_time.buf, &now_ns, Py_MIN((size_t)one_time.len, sizeof now_ns));
    return done(PySequence_InPlaceConcat(times, one_time.obj));
}

static int note_token(Span *span) {
    int64_t chunk;
    OWNED PyObject *generation = Py_NewRef(span->generation);
    EXPECT(generation, Generation);
    OWNED PyObject *times = Py_NewRef(GET(generation, Generation, times));
    TRY(append_now(times));
    TRY(read_integer(bound.CHUNK, &chunk));
    return PySequence_Size(times) > chunk ? done(CALL_METHOD(generation, names.cut, span)) : 0;
}

TWIN(note_tokens) {
    PyObject *clock = takes(count, 1, 1) ? span_clock() : NULL;
    if (!clock) return NULL;
    OWNED PyObject *span = Py_NewRef(IS(self, Task) ? GET(self, Task, _span) : Py_None);
    if (args[0] == bound.one && is_span(span) && ((Span *)span)->iterating && PyCFunction_CheckExact(clock))
        return none_unless_failed(note_token((Span *)span));
    return CALL_METHOD(self, names._add_tokens, args[0]);
}

PyMethodDef gputrace_iteration_twins[] = {
    ROW("_spans_if_all_traced", spans_if_all_traced), ROW("_not_iterating", not_iterating),
    ROW("_are_counts", are_counts), ROW("Task._note_tokens", note_tokens), LAST_ROW,
};
