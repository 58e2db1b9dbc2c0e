/* The fields of a span. `SpanFields` in gputrace/core/span_fields.py is the reference, and says what each means. */
#ifndef GPUTRACE_SPAN_H
#define GPUTRACE_SPAN_H

#include "twins.h"

#pragma GCC visibility push(hidden)

enum { QUEUED, RUNNING, WAITING, SENT, ENDED, INHERITED };

/* Python may put any object in these, but never deletes one, so none is NULL. A stamp is an int or None. */
#define SPAN_OBJECTS(X) \
    X(site) X(kind) X(parent) X(identity) X(worker) X(executor) X(holds_executor) \
    X(enqueued_ns) X(dequeued_ns) X(started_ns) X(completed_ns) X(ended_ns) X(attributes) \
    X(waits) X(group) X(outer) X(otel_context) X(timings) X(token) X(handle) X(exported) \
    X(result) X(failure) X(device) X(action_id) X(size) X(marks) X(links) X(batch_size) X(members) \
    X(generation) X(queue_inferred) X(unit) X(within) X(pending_parent) X(joined) X(step_number) \
    X(times_ns) X(prefill)
#define SPAN_FLAGS(X) X(outermost) X(detailed) X(automatic) X(mutes) X(iterating) X(wanted)

#define DECLARE_FLAG(name) bool name;

typedef struct {
    PyObject_HEAD
    uint64_t span_id, trace_high, trace_low; /* `random_ids`, from its highest bits to its lowest */
    Py_ssize_t payload_size;
    int stage;
    SPAN_FLAGS(DECLARE_FLAG)
    SPAN_OBJECTS(DECLARE_OBJECT)
    PyObject *random_ids; /* the three ids as one int, or None until Python asks for that */
} Span;

extern PyType_Spec gputrace_span_spec;
extern PyTypeObject *gputrace_span_fields;

static inline bool is_span(PyObject *object) {
    return Py_IS_TYPE(object, (PyTypeObject *)bound.Span) || PyObject_TypeCheck(object, gputrace_span_fields);
}

/* The same object, or NULL with a TypeError. */
static inline Span *as_span(PyObject *object) { return is_span(object) ? (Span *)object : wrong_type("a span"); }

/* Whether it is exactly a `Span`. A subclass may override a method, which must then be called by its name. */
static inline bool is_plain(Span *span) { return Py_IS_TYPE((PyObject *)span, (PyTypeObject *)bound.Span); }

/* span.c */
Span *span_new(PyObject *kind, PyObject *site);
PyObject *span_trace_id(Span *span);

/* span_stages.c. Like all that return an int here, they give -1 with an exception. */
PyObject *first_open(PyObject *scope);
int inside_explicit_task(void);
int span_wait_in_queue(Span *span);
int span_start_exec(Span *span);
int span_stop_running(Span *span);
int span_abandon_if_queued(Span *span);
int span_keep_open(Span *span, PyObject *reason);
int span_release(Span *span, PyObject *reason, PyObject *at_ns);

/* span_exec.c */
PyObject *get_innermost(void);
int span_enter(Span *span, PyObject *stream, bool holds_executor, bool in_coroutine);
int span_leave(Span *span, PyObject *error);
int span_leave_raising(Span *span);

/* buffer.c */
int buffer_put(Span *span);
int buffer_notice(Span *span);

/* details.c */
int span_add_details(Span *span, PyObject *action_id, PyObject *size, PyObject *attributes, PyObject *after);

/* sites.c */
PyObject *site_for(PyObject *const *given, Py_ssize_t count);

/* start.c */
int span_look_around(Span *span);
Span *span_start(PyObject *site, PyObject *labels, PyObject *parent, PyObject *kind);

/* task.c and exec_block.c */
typedef struct {
    bool holds_executor, in_coroutine;
} Style;

extern PyType_Spec gputrace_exec_block_spec;
extern PyTypeObject *gputrace_exec_block;
PyObject *task_new(Span *span);
int task_begin_exec(PyObject *task, PyObject *stream, bool hold, Style style, Span **begun);

/* device_timing.c */
int device_on_start(Span *span, PyObject *stream, bool in_coroutine);
int device_on_end(Span *span);

#pragma GCC visibility pop
#endif
