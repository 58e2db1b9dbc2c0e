/* Device timing on the program's threads. */
#ifndef GPUTRACE_TIMER_H
#define GPUTRACE_TIMER_H

#include "cuda_events.h"
#include "span.h"
#include "timeline.h"

#pragma GCC visibility push(hidden)

/* event_calls.c */
const Driver *driver_of(PyObject *calls); /* NULL for any other object than an `EventCalls` */
PyObject *answer_of(int code, const Recording *recording);

/* timer.c */
int timer_find_thread(unsigned long *thread); /* `_get_ident()` in timer.py */
PyObject *timer_begin(PyObject *timer, PyObject *located, bool is_named);
bool timer_can_end(PyObject *timer, PyObject *timing, unsigned long thread);
PyObject *timer_take_event(PyObject *timing);
int timer_end(PyObject *timer, PyObject *timing, PyObject *event, int *code);

/* poller.c */
int poller_expect(PyObject *ticket, PyObject *callback);
int poller_attend(void);

#pragma GCC visibility pop
#endif
