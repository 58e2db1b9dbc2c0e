/* An exec's pair of events. gputrace/cuda/timeline.py is the reference, and says what each field means. */
#ifndef GPUTRACE_TIMELINE_H
#define GPUTRACE_TIMELINE_H

#include "twins.h"

#pragma GCC visibility push(hidden)

enum { START, END, DROP };
enum { CHOSEN, SEEN, SEEN_INSIDE, SUSPECTED };
enum { TIMES_END = 1 }; /* the place of `end_ns` in `Times` */

typedef struct {
    PyObject_HEAD
    PyObject *start, *end; /* the events as ints, so it needs no place in the collector's lists */
    long long start_recorded_ns, end_recorded_ns, lead_ns, position, start_ns, share_ns;
    unsigned long thread;
    int basis;
    bool has_end_mark, is_dropped, overlapped;
} Interval;

extern PyType_Spec gputrace_interval_spec;
extern PyTypeObject *gputrace_interval;

static inline Interval *as_interval(PyObject *object) {
    return !object ? NULL : Py_IS_TYPE(object, gputrace_interval) ? (Interval *)object : wrong_type("an interval");
}

static inline bool is_event(PyObject *event) { return event != bound.zero; }

/* interval.c */
Interval *interval_new(unsigned long thread, PyObject *start, long long recorded_ns, int basis);
int timeline_mark(PyObject *timeline, int kind, Interval *interval);
int timeline_add_pending(PyObject *timeline, int change);

#pragma GCC visibility pop
#endif
