/* The twins of the methods of `Span` in gputrace/core/span.py that take it from its queue to the buffer. */
#include "span.h"

enum { MOST_NESTED = 16 };

/* A borrowed reference. */
PyObject *first_open(PyObject *scope) {
    while (scope != Py_None && is_span(scope) && ((Span *)scope)->stage >= SENT) scope = ((Span *)scope)->outer;
    return scope;
}

int span_wait_in_queue(Span *span) {
    int64_t limit;
    TRY(PyDict_SetItem(bound.idle, OBJECT(span), Py_None));
    EXPECT(bound.buffer, Buffer);
    TRY(read_integer(GET(bound.buffer, Buffer, limit), &limit));
    return PyDict_Size(bound.idle) > limit ? done(CALL(bound.abandon_oldest)) : 0;
}

int span_start_exec(Span *span) {
    int is_queued = span->stage == QUEUED ? 1 : truth(CALL_METHOD(OBJECT(span), names.take_back));
    if (is_queued <= 0) return is_queued < 0 ? -1 : done(CALL_METHOD(OBJECT(span), names.misuse, names.exec));
    span->stage = RUNNING;
    TRY(discard_key(bound.idle, OBJECT(span)));
    return 1;
}

int span_keep_open(Span *span, PyObject *reason) {
    if (span->waits == Py_None) {
        OWNED PyObject *fresh = PySet_New(NULL);
        if (!fresh) return -1;
        if (span->waits == Py_None) assign(&span->waits, fresh);
    }
    OWNED PyObject *waits = Py_NewRef(span->waits);
    return PySet_Add(waits, reason);
}

static bool has_waits(Span *span) { return PySet_CheckExact(span->waits) && PySet_Size(span->waits); }

/* Only units, steps, batches and engines list tasks. So a task with none of them above it is in no lasting cycle. */
static bool is_acyclic(Span *span) {
    if (span->kind != names.task) return false;
    for (int depth = 0; depth < MOST_NESTED; depth++) {
        if (!is_plain(span) || span->unit != Py_None || span->within != Py_None) return false;
        if (span->batch_size != Py_None || span->generation != Py_None) return false;
        if (span->outer == Py_None) return true;
        if (!is_span(span->outer)) return false;
        span = (Span *)span->outer;
    }
    return false;
}

/* Spare the collector its visits to a finished task, which blame keeps for long enough to get several. */
static void untrack(Span *span) {
    PyObject_GC_UnTrack(span);
    if (PyTuple_Check(span->identity)) PyObject_GC_UnTrack(span->identity); /* these two refer to no span */
    if (PyTuple_Check(span->device)) PyObject_GC_UnTrack(span->device);
}

static int deliver(Span *span, bool leaves_group) {
    if (span->outer != Py_None) assign(&span->outer, first_open(span->outer));
    assign(&span->otel_context, Py_None);
    if (span->waits != Py_None && !has_waits(span)) assign(&span->waits, Py_None);
    if (is_acyclic(span)) untrack(span);
    else if (!PyObject_GC_IsTracked(OBJECT(span))) PyObject_GC_Track(span);
    TRY(buffer_put(span));
    return span->group != Py_None && leaves_group ? done(CALL_METHOD(OBJECT(span), names.leave_group)) : 0;
}

static int deliver_by_class(Span *span, bool leaves_group) {
    return is_plain(span) ? deliver(span, leaves_group)
                          : done(CALL_METHOD(OBJECT(span), names.deliver, BOOL(leaves_group)));
}

int span_stop_running(Span *span) {
    if (span->stage != RUNNING) return 0;
    int stage = span->stage = has_waits(span) ? WAITING : ENDED;
    TRY(discard_key(bound.running, OBJECT(span)));
    if (stage == ENDED) return deliver_by_class(span, true);
    if (span->outermost || span->device != Py_None) TRY(buffer_notice(span));
    TRY(span_wait_in_queue(span));
    return span->stage == ENDED ? discard_key(bound.idle, OBJECT(span)) : 0;
}

int span_abandon_if_queued(Span *span) {
    OWNED PyObject *now = stamp_now();
    if (!now || span->stage != QUEUED || has_waits(span)) return now ? 0 : -1;
    assign(&span->ended_ns, now);
    span->stage = ENDED, span->detailed = true;
    assign(&span->result, names.abandoned);
    TRY(discard_key(bound.idle, OBJECT(span)));
    return deliver_by_class(span, true);
}

static int release(Span *span, PyObject *reason, PyObject *at_ns, bool leaves_group) {
    if (span->stage >= SENT || !has_waits(span)) return 0;
    OWNED PyObject *waits = Py_NewRef(span->waits), *generation = Py_NewRef(span->generation);
    int is_waiting = PySet_Contains(waits, reason);
    if (is_waiting <= 0) return is_waiting;
    if (reason == bound.HOLD && generation != Py_None)
        TRY(done(CALL_METHOD(OBJECT(span), names._end_iterating, generation)));
    if (at_ns != Py_None) {
        OWNED PyObject *ended_ns = Py_NewRef(span->ended_ns);
        int is_later = ended_ns == Py_None ? 1 : PyObject_RichCompareBool(at_ns, ended_ns, Py_GT);
        TRY(is_later);
        if (is_later) assign(&span->ended_ns, at_ns);
    }
    TRY(PySet_Discard(waits, reason));
    if (span->stage != WAITING || has_waits(span)) return 0;
    span->stage = ENDED;
    TRY(discard_key(bound.idle, OBJECT(span)));
    TRY(deliver_by_class(span, leaves_group));
    return 1;
}

int span_release(Span *span, PyObject *reason, PyObject *at_ns) {
    return is_plain(span) ? release(span, reason, at_ns, true)
                          : truth(CALL_METHOD(OBJECT(span), names.release, reason, at_ns));
}

TWIN(wait_in_queue) {
    if (!takes(count, 0, 0) || !as_span(self)) return NULL;
    return none_unless_failed(span_wait_in_queue((Span *)self));
}

TWIN(start_exec) {
    if (!takes(count, 0, 0) || !as_span(self)) return NULL;
    return bool_unless_failed(span_start_exec((Span *)self));
}

TWIN(keep_open) {
    if (!takes(count, 1, 1) || !as_span(self)) return NULL;
    return none_unless_failed(span_keep_open((Span *)self, args[0]));
}

TWIN(stop_running) {
    if (!takes(count, 0, 0) || !as_span(self)) return NULL;
    return none_unless_failed(span_stop_running((Span *)self));
}

TWIN(deliver) {
    if (!takes(count, 0, 1) || !as_span(self)) return NULL;
    return none_unless_failed(deliver((Span *)self, count < 1 || args[0] == Py_True));
}

TWIN(release) {
    if (!takes(count, 2, 3) || !as_span(self)) return NULL;
    return bool_unless_failed(release((Span *)self, args[0], args[1], count < 3 || args[2] == Py_True));
}

static bool is_explicit(Span *span) {
    if (span->mutes) return true;
    return span->stage == RUNNING && !span->automatic && PySequence_Contains(bound.SCOPES, span->kind) == 0;
}

int inside_explicit_task(void) {
    OWNED PyObject *innermost = get_innermost();
    for (PyObject *scope = innermost; scope && is_span(scope); scope = ((Span *)scope)->outer)
        if (is_explicit((Span *)scope)) return 1;
    return PyErr_Occurred() ? -1 : 0;
}

TWIN(inside_explicit_task) { return takes(count, 0, 0) ? bool_unless_failed(inside_explicit_task()) : NULL; }

PyMethodDef gputrace_stage_twins[] = {
    ROW("Span.wait_in_queue", wait_in_queue), ROW("Span.start_exec", start_exec), ROW("Span.keep_open", keep_open),
    ROW("Span.stop_running", stop_running),   ROW("Span.deliver", deliver),       ROW("Span.release", release),
    ROW("inside_explicit_task", inside_explicit_task), LAST_ROW,
};
