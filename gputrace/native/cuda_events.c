#define _POSIX_C_SOURCE 200809L
#include "cuda_events.h"

#include <time.h>

enum { CAPTURING = -1, THREAD_MOVED = -2, FOREIGN_STREAM = -3 };
enum { INVALID_CONTEXT = 201, NOT_READY = 600, CONTEXT_IS_DESTROYED = 709, IMPLICIT_CAPTURE = 906 };
enum { NON_BLOCKING = 1, RELAXED_CAPTURE = 2, PROBE_ROUNDS = 2 };

#define TRY(call) do { int failure = (call); if (failure) return failure; } while (0)

/* What a group of calls changed on its thread, and must put back. */
typedef struct {
    bool has_pushed, is_relaxed;
    int mode;
} Changes;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* The id of a context, or of the current one if it is NULL; 0 if there is no such context. */
static int find_id(const Driver *driver, Handle context, Id *id) {
    if (!driver->context_id) {
        if (!context) TRY(driver->current_context(&context));
        *id = (uintptr_t)context;
        return 0;
    }
    int code = driver->context_id(context, id);
    if (code) *id = 0;
    return code == INVALID_CONTEXT || code == CONTEXT_IS_DESTROYED ? 0 : code;
}

static int enter(const Driver *driver, Context context, Changes *changes) {
    Id id;
    TRY(find_id(driver, context.handle, &id));
    if (id != context.id) return CONTEXT_IS_DESTROYED;
    TRY(driver->push(context.handle));
    changes->has_pushed = true;
    return 0;
}

static int enter_to_query(const Driver *driver, Context context, Changes *changes) {
    TRY(enter(driver, context, changes));
    changes->mode = RELAXED_CAPTURE;
    TRY(driver->exchange_mode(&changes->mode));
    changes->is_relaxed = true;
    return 0;
}

static void restore(const Driver *driver, Changes changes) {
    Handle popped;
    if (changes.is_relaxed) driver->exchange_mode(&changes.mode);
    if (changes.has_pushed) driver->pop(&popped);
}

static int check_stream(const Driver *driver, Context context, Recording *recording) {
    Id id = 0;
    Handle owner;
    unsigned flags;
    if (driver->stream_id) TRY(driver->stream_id(recording->stream, &id));
    if (id && id == recording->stream_id) return 0;
    TRY(driver->stream_context(recording->stream, &owner));
    if (owner != context.handle) return FOREIGN_STREAM;
    TRY(driver->stream_flags(recording->stream, &flags));
    recording->stream_id = id;
    recording->is_blocking = !(flags & NON_BLOCKING);
    recording->is_new_stream = true;
    return 0;
}

static int record(const Driver *driver, Context context, Recording *recording, Changes *changes) {
    TRY(find_id(driver, NULL, &recording->current_id));
    if (recording->checks_thread && recording->current_id != recording->required_id) return THREAD_MOVED;
    if (recording->current_id != context.id) TRY(enter(driver, context, changes));
    int status = 0, code = driver->is_capturing(recording->stream, &status);
    if (code && code != IMPLICIT_CAPTURE) return code;
    if (code || status) return CAPTURING;
    if (recording->checks_stream) TRY(check_stream(driver, context, recording));
    recording->recorded_ns = now_ns();
    return recording->event ? driver->record(recording->event, recording->stream) : 0;
}

int gputrace_record(const Driver *driver, Context context, Recording *recording) {
    Changes changes = {0};
    int code = record(driver, context, recording, &changes);
    restore(driver, changes);
    return code;
}

int gputrace_create(const Driver *driver, Context context, Handle *events, size_t wanted, size_t *made) {
    Changes changes = {0};
    int code = enter(driver, context, &changes);
    *made = 0;
    while (!code && *made < wanted && !(code = driver->create_event(&events[*made], 0))) ++*made;
    restore(driver, changes);
    return code;
}

static int subtract(const Driver *driver, Handle since, Handle event, int64_t *elapsed_ns) {
    float milliseconds;
    TRY(driver->elapsed(&milliseconds, since, event));
    *elapsed_ns = (int64_t)(milliseconds * 1e6 + (milliseconds < 0 ? -0.5 : 0.5));
    return 0;
}

static int record_and_poll(const Driver *driver, Probe *probe) {
    int64_t deadline_ns = now_ns() + probe->patience_ns;
    for (int round = 0; round < PROBE_ROUNDS; round++) {
        probe->recorded_ns = now_ns();
        TRY(driver->record(probe->event, probe->stream));
        int code;
        while ((code = driver->query_event(probe->event)) == NOT_READY && now_ns() < deadline_ns) {}
        TRY(code);
        if ((probe->seen_ns = now_ns()) >= deadline_ns) break;
    }
    return subtract(driver, probe->since, probe->event, &probe->elapsed_ns);
}

int gputrace_probe(const Driver *driver, Context context, Probe *probe) {
    Changes changes = {0};
    int code = enter_to_query(driver, context, &changes);
    if (!code) code = record_and_poll(driver, probe);
    restore(driver, changes);
    return code;
}

static int read_sequence(const Driver *driver, Sequence *sequence) {
    for (; sequence->read < sequence->count; sequence->read++) {
        Pair *pair = &sequence->pairs[sequence->read];
        TRY(driver->query_event(pair->event));
        TRY(subtract(driver, pair->since, pair->event, &pair->elapsed_ns));
        sequence->at_ns = now_ns();
    }
    return 0;
}

void gputrace_read(const Driver *driver, Context context, Sequence *sequences, size_t count) {
    Changes changes = {0};
    int code = enter_to_query(driver, context, &changes);
    for (size_t at = 0; at < count; at++) {
        sequences[at].read = 0;
        sequences[at].at_ns = now_ns();
        sequences[at].code = code ? code : read_sequence(driver, &sequences[at]);
    }
    restore(driver, changes);
}
