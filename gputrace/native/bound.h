/* What the twins know of the Python side. Each module gives its own objects to `native.bind` as it is imported. */
#ifndef GPUTRACE_BOUND_H
#define GPUTRACE_BOUND_H

#include "extension.h"

#pragma GCC visibility push(hidden)

/* Each is None until it is bound. */
#define BOUND_OBJECTS(X) \
    /* pipeline */ \
    X(Record) X(blank_record) X(Mark) X(Link) X(valid_name) X(add_generation) \
    /* core */ \
    X(Buffer) X(buffer) X(Site) X(Worker) X(this_thread) X(observers_everywhere) X(observers_of_thread) X(tell_thread) \
    X(Span) X(HOLD) X(get_innermost) X(set_innermost) X(reset_innermost) X(running) X(idle) \
    X(abandon_oldest) X(pin_context) X(otel) X(root_identity) X(RANDOM_BITS) \
    /* capture */ \
    X(Task) X(NO_LABELS) X(adopt_foreign) X(adopt_outer) X(add_details) X(consumers) X(begin_for_held) \
    X(hold_open) X(check_stream)

/* The slots that are read in place, by class. */
#define BOUND_SLOTS(X) \
    X(Record, trace_id) X(Record, span_id) X(Record, parent_span_id) X(Record, random_trace_id) X(Record, resource) \
    X(Record, start_ns) X(Record, end_ns) X(Record, queue_ns) X(Record, prepare_ns) X(Record, exec_ns) \
    X(Record, async_ns) X(Record, kind) X(Record, model) X(Record, action) X(Record, model_version) \
    X(Record, function) X(Record, executor) X(Record, pool) X(Record, thread_id) X(Record, holds_executor) \
    X(Record, weight) X(Record, trace_state) X(Record, kept) X(Record, attributes) X(Record, result) \
    X(Record, action_id) X(Record, size) X(Record, batch_size) X(Record, queue_inferred) X(Record, joined) \
    X(Record, step_number) X(Record, error_type) X(Record, error_message) X(Record, error_stack) X(Record, marks) \
    X(Record, links) X(Record, gpu_wait_ns) X(Record, gpu_ns) X(Record, gpu_share_ns) X(Record, gpu_overlapped) \
    X(Record, device) X(Record, device_uuid) X(Record, stream) \
    X(Site, action) X(Site, model_version) X(Site, function) X(Site, pool) X(Worker, thread_id) X(Worker, pool) \
    X(Buffer, entries) X(Buffer, limit) X(Buffer, roomy) X(Buffer, needs_writer) X(Buffer, thresholds) \
    X(Site, model) X(Site, executor) X(Worker, holder) X(Task, _span)

/* Names of attributes and methods, and texts that fields are compared with. */
#define NAMES(X) \
    X(_count_overflow) X(_end_iterating) X(_name) X(_take_payload) X(append) X(current) X(deliver) X(exec) X(failed) \
    X(is_tracking) X(leave) X(leave_group) X(leave_scope) X(misuse) X(note_error) X(ok) X(on_end) X(on_start) \
    X(release) X(request) X(start_writer) X(take_back) X(task) X(wake)

#define DECLARE_OBJECT(name) PyObject *name;
#define DECLARE_OFFSET(kind, name) Py_ssize_t kind##_##name;

extern struct Bound {
    BOUND_OBJECTS(DECLARE_OBJECT)
    PyObject *empty, *any_model; /* () and "*" */
} bound;
extern struct Offsets { BOUND_SLOTS(DECLARE_OFFSET) } offsets;
extern struct Names { NAMES(DECLARE_OBJECT) } names;

#pragma GCC visibility pop
#endif
