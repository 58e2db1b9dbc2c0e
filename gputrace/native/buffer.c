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
