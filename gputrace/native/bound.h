/* What the twins know of the Python side. Each module gives its own objects to `twins.bind` as it is imported. */
#ifndef GPUTRACE_BOUND_H
#define GPUTRACE_BOUND_H

#include "extension.h"

#pragma GCC visibility push(hidden)

/* Each is None until it is bound. */
#define BOUND_OBJECTS(X) \
    /* pipeline */ \
    X(Record) X(blank_record) X(Mark) X(Link) X(valid_name) X(add_generation) X(GAP_EDGES) \
    /* cuda */ \
    X(Clock) X(DRIFT) X(CLOSE_NS) X(FIXED_FOR_NS) X(EventPool) X(Context) X(Routes) X(StreamRoute) X(Reader) \
    X(Timeline) X(Times) X(MOST_PENDING) X(LONG_NS) X(ROUNDING_NS) X(Timer) X(Timing) X(get_ident) \
    /* core */ \
    X(Buffer) X(buffer) X(Site) X(sites) X(new_site) X(Worker) X(this_thread) \
    X(observers_everywhere) X(observers_of_thread) X(tell_thread) \
    X(Span) X(span_globals) X(HOLD) X(SCOPES) X(running) X(idle) X(abandon_oldest) X(pin_context) \
    X(get_innermost) X(set_innermost) X(reset_innermost) X(copy_context) \
    X(Otel) X(otel) X(root_identity) X(RANDOM_BITS) X(Generation) X(CHUNK) X(one_time) \
    X(add_converted) X(attribute_keys) X(MOST_ATTRIBUTES) X(LONGEST_LABEL) X(AN_ENTRY) \
    /* queue_waits */ \
    X(QueueState) X(queue_states) X(Stamp) X(STAMPS_SLACK) X(MOST_STAMPS) \
    X(DequeuedItem) X(known_traits) X(traits_of) X(says_stop) X(rows_of) X(get_referents) \
    X(Consumer) X(of_thread) X(get_consumer_of_task) X(Arrival) X(NOBODY) X(is_argument) \
    X(LogRecord) X(first_use) X(stamp_of) X(parent_of_items) X(note_getter) X(asyncio_consumer) \
    /* capture */ \
    X(Phases) X(Task) X(leave_activity) X(style_of) X(contextlib_globals) \
    X(NO_LABELS) X(adopt_foreign) X(adopt_outer) X(add_details) \
    X(consumer_globals) X(begin_for_all) X(site_of_work) X(release_worker_loop) X(hold_open) X(check_stream) \
    /* device timing */ \
    X(Poller) X(poller) X(STARVED_S) X(report_raised) X(device_observer) X(device_globals) X(DEVICE) X(modules) \
    X(CurrentOn) X(locate_stream) X(current_stream) X(is_wanted) X(begin_timing) X(end_timings) X(end_refused) \
    X(device_failed) X(count_raised)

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
    X(Site, label) X(Site, action) X(Site, model_version) X(Site, function) X(Site, pool) \
    X(Worker, thread_id) X(Worker, pool) \
    X(Clock, anchor_position) X(Clock, _known_position) X(Clock, _known_ns) X(Clock, _fixed_until_ns) \
    X(EventPool, _free) X(EventPool, withheld) X(Reader, busy) X(Routes, known) \
    X(Context, handle) X(Context, id) X(Context, error) X(Context, pool) \
    X(Context, has_blocking_stream) X(Context, pool_has_blocking_stream) \
    X(StreamRoute, context) X(StreamRoute, timeline) X(StreamRoute, green) \
    X(Timeline, _pool) X(Timeline, _clock) X(Timeline, _names) X(Timeline, stream_id) X(Timeline, is_blocking) \
    X(Timeline, pending) X(Timeline, _marks) X(Timeline, _reading) X(Timeline, _not_ready_ns) X(Timeline, _open) \
    X(Timeline, _cursor) X(Timeline, _last_ended) \
    X(Timer, _calls) X(Timer, _routes) X(Timer, _thread) X(Timer, reader) X(Timer, device_count) \
    X(Timing, context) X(Timing, green) X(Timing, timeline) X(Timing, interval) X(Timing, handle) X(Timing, owner) \
    X(Timing, is_open) X(Timing, is_default) \
    X(Buffer, entries) X(Buffer, limit) X(Buffer, roomy) X(Buffer, needs_writer) X(Buffer, thresholds) \
    X(Buffer, gpu_timing) X(Site, model) X(Site, executor) X(Site, checks_to_skip) X(Worker, holder) X(Task, _span) \
    X(Buffer, on) X(Phases, _key) X(Phases, _tasks) X(Otel, current) X(Generation, times) \
    X(QueueState, pool) X(QueueState, ignored) X(QueueState, one_at_a_time) X(QueueState, kept) \
    X(QueueState, returned) X(QueueState, name) X(QueueState, _stamps) X(QueueState, _consumers) \
    X(DequeuedItem, kind) X(DequeuedItem, address) X(DequeuedItem, key) X(DequeuedItem, queue_state) \
    X(DequeuedItem, stamp) X(DequeuedItem, dequeued_ns) X(DequeuedItem, itself) X(DequeuedItem, parts) \
    X(DequeuedItem, futures) X(DequeuedItem, tags) X(DequeuedItem, left_over) X(DequeuedItem, rows) \
    X(DequeuedItem, is_result) X(DequeuedItem, acknowledged) X(DequeuedItem, says_stop) \
    X(Consumer, number) X(Consumer, served) X(Consumer, held) X(Consumer, offer) X(Consumer, work) \
    X(Consumer, standing) X(Consumer, _spent) X(Consumer, surplus) X(Consumer, _is_untraced) \
    X(Poller, _callbacks) X(Poller, _prompt) X(Poller, _conditions) X(Poller, _delivering) X(Poller, _is_asleep) \
    X(Poller, _due) X(Poller, _wake_at)

/* Names of attributes and methods, and texts that fields are compared with. */
#define NAMES(X) \
    X(__sizeof__) X(_add_tokens) X(_begin_round) X(_claim_some) X(_count_overflow) X(_end_iterating) X(_give_up) \
    X(_make_room) X(_name) X(_start) X(_take_payload) X(_timer) X(_warn_of_finder) X(_warn_of_key) X(abandoned) \
    X(add_attributes) X(all) X(append) X(attend) X(begin) X(co_flags) X(consumer) X(context_id) X(cuda) X(cupy) \
    X(current) X(cut) X(deliver) X(drop) X(exec) X(failed) X(is_initialized) X(is_tracking) X(leave) X(leave_group) \
    X(leave_scope) X(misuse) X(monotonic_ns) X(note_error) X(ok) X(on_end) X(on_start) X(release) X(request) \
    X(resume_begin) X(stamp) X(start_writer) X(take_back) X(task) X(torch) X(unstamp) X(wake)

#define DECLARE_OBJECT(name) PyObject *name;
#define DECLARE_OFFSET(kind, name) Py_ssize_t kind##_##name;

extern struct Bound {
    BOUND_OBJECTS(DECLARE_OBJECT)
    PyObject *empty, *zero, *one, *any_model; /* (), 0, 1 and "*" */
} bound;
extern struct Offsets { BOUND_SLOTS(DECLARE_OFFSET) } offsets;
extern struct Names { NAMES(DECLARE_OBJECT) } names;

#pragma GCC visibility pop
#endif
