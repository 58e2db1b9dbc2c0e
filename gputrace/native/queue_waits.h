/* The twins of gputrace/queue_waits/, for an item that goes once through a queue that is known. */
#ifndef GPUTRACE_QUEUE_WAITS_H
#define GPUTRACE_QUEUE_WAITS_H

#include "span.h"

#pragma GCC visibility push(hidden)

enum { STAMP_ENQUEUED, STAMP_PARENT, STAMP_PRODUCER, STAMP_ANSWERS };                        /* places in `Stamp` */
enum { ARRIVAL_ENQUEUED, ARRIVAL_DEQUEUED, ARRIVAL_PARENT, ARRIVAL_POOL, ARRIVAL_INFERRED }; /* and in `Arrival` */

/* Whether it is a list with something in it. */
static inline bool has_items(PyObject *list) { return PyList_CheckExact(list) && PyList_Size(list); }

/* queue_items.c */
PyObject *item_new(PyObject *item, PyObject *state, PyObject *stamp);
int item_look_inside(PyObject *taken, PyObject *item);
int item_is_gone(PyObject *taken);
int item_is(PyObject *taken, PyObject *object);

/* consumers.c */
PyObject *consumer_of_thread(void);
PyObject *consumer_with_items(void);
int consumer_may_be_giving(PyObject *consumer, PyObject *address);
int consumer_take(PyObject *consumer, PyObject *item, PyObject *state, PyObject *stamp);

/* claims.c */
PyObject *consumer_claim(PyObject *consumer, PyObject *label, PyObject *size, PyObject *args, PyObject *kwargs);

#pragma GCC visibility pop
#endif
