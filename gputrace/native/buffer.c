/* The twins of `put` and `notice` in gputrace/core/buffer.py. */
#include "span.h"

typedef struct {
    int64_t held, limit, roomy;
} Room;

static int measure(PyObject *entries, Room *room) {
    TRY(read_integer(GET(bound.buffer, Buffer, limit), &room->limit));
    TRY(read_integer(GET(bound.buffer, Buffer, roomy), &room->roomy));
    return (room->held = PyObject_Size(entries)) < 0 ? -1 : 0;
}

static bool has_payload(Span *span) {
    return span->attributes != Py_None
           || (span->detailed
               && !(span->failure == Py_None && is_unset(span->links) && is_unset(span->members)
                    && is_unset(span->marks)));
}

enum { DEEPEST = 16 };

/* Only units, steps, batches and engines list tasks. So a task with none of them above it is in no lasting cycle. */
static bool is_acyclic(Span *span) {
    if (span->kind != names.task) return false;
    for (int depth = 0; depth < DEEPEST; depth++) {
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
    if (PyTuple_Check(span->identity)) PyObject_GC_UnTrack(span->identity); /* these three refer to no span */
    if (PyTuple_Check(span->device)) PyObject_GC_UnTrack(span->device);
    if (PySet_CheckExact(span->waits) && !PySet_Size(span->waits)) PyObject_GC_UnTrack(span->waits);
}

int buffer_put(Span *span) {
    EXPECT(bound.buffer, Buffer);
    OWNED PyObject *entries = Py_NewRef(GET(bound.buffer, Buffer, entries));
    Room room;
    TRY(measure(entries, &room));
    int fits = room.held < room.limit;
    if (fits && has_payload(span) && (fits = truth(CALL_METHOD(bound.buffer, names._take_payload, span))) < 0)
        TRY(ignore_raised(PyExc_RuntimeError));
    if (!fits) return done(CALL_METHOD(bound.buffer, names._count_overflow, span));
    TRY(done(CALL_METHOD(entries, names.append, span)));
    if (is_acyclic(span)) untrack(span);
    if (room.held != room.roomy || done(CALL_METHOD(bound.buffer, names.wake)) == 0) return 0;
    return ignore_raised(PyExc_RecursionError); /* the writer also wakes by itself */
}

int buffer_notice(Span *span) {
    EXPECT(bound.buffer, Buffer);
    OWNED PyObject *entries = Py_NewRef(GET(bound.buffer, Buffer, entries));
    Room room;
    TRY(measure(entries, &room));
    if (room.held >= room.roomy) return 0;
    OWNED PyObject *notice = PyList_New(1);
    if (!notice) return -1;
    PyObject_GC_UnTrack(notice); /* no span refers to it */
    TRY(PyList_SetItem(notice, 0, Py_NewRef(OBJECT(span))));
    return done(CALL_METHOD(entries, names.append, notice));
}
