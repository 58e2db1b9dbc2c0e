/* The type `Interval`, and the twins of the methods that add its marks to a `Timeline`. */
#include "timeline.h"

#include <structmember.h>

PyTypeObject *gputrace_interval;

Interval *interval_new(unsigned long thread, PyObject *start, long long recorded_ns, int basis) {
    Interval *interval = (Interval *)PyType_GenericAlloc(gputrace_interval, 0);
    if (!interval) return NULL;
    interval->start = Py_NewRef(start), interval->end = Py_NewRef(bound.zero);
    interval->thread = thread, interval->start_recorded_ns = recorded_ns, interval->basis = basis;
    return interval;
}

static PyObject *create(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long thread;
    PyObject *start;
    long long recorded_ns;
    int basis;
    if (!PyArg_ParseTuple(args, "kO!Li", &thread, &PyLong_Type, &start, &recorded_ns, &basis)) return NULL;
    return OBJECT(interval_new(thread, start, recorded_ns, basis));
}

static void deallocate(PyObject *self) {
    Py_XDECREF(((Interval *)self)->start);
    Py_XDECREF(((Interval *)self)->end);
    PyObject_Free(self);
    Py_DECREF(gputrace_interval);
}

int timeline_add_pending(PyObject *timeline, int change) {
    int64_t pending;
    READ(timeline, Timeline, pending, &pending);
    WRITE(timeline, Timeline, pending, pending + change);
    return 0;
}

/* `mark_start` and `mark_end` */
int timeline_mark(PyObject *timeline, int kind, Interval *interval) {
    EXPECT(timeline, Timeline);
    OWNED PyObject *number = PyLong_FromLong(kind);
    OWNED PyObject *mark = number ? PyTuple_Pack(2, number, interval) : NULL;
    if (!mark) return -1;
    PyObject_GC_UnTrack(mark);
    if (kind == END) {
        if (interval->has_end_mark) return 0;
        TRY(timeline_add_pending(timeline, 1));
        interval->has_end_mark = true;
    }
    OWNED PyObject *marks = Py_NewRef(GET(timeline, Timeline, _marks));
    return done(CALL_METHOD(marks, names.append, mark));
}

#define MEMBER(name, type) {#name, type, offsetof(Interval, name), 0, NULL}

static PyMemberDef members[] = {
    MEMBER(start, T_OBJECT_EX),
    MEMBER(end, T_OBJECT_EX),
    MEMBER(start_recorded_ns, T_LONGLONG),
    MEMBER(end_recorded_ns, T_LONGLONG),
    MEMBER(lead_ns, T_LONGLONG),
    MEMBER(position, T_LONGLONG),
    MEMBER(start_ns, T_LONGLONG),
    MEMBER(share_ns, T_LONGLONG),
    MEMBER(thread, T_ULONG),
    MEMBER(basis, T_INT),
    MEMBER(has_end_mark, T_BOOL),
    MEMBER(is_dropped, T_BOOL),
    MEMBER(overlapped, T_BOOL),
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, deallocate}, {Py_tp_members, members}, {0, NULL}};

PyType_Spec gputrace_interval_spec = {
    .name = "gputrace.native._extension.Interval",
    .basicsize = sizeof(Interval),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
