/* Groups of CUDA driver calls. They touch no Python object, so they run without the GIL.
 *
 * gputrace/cuda/event_calls.py is the reference for each: it makes the same calls in the same order.
 */
#ifndef GPUTRACE_CUDA_EVENTS_H
#define GPUTRACE_CUDA_EVENTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void *Handle;
typedef unsigned long long Id;

/* Python finds the functions, so that the extension links against no driver. The ids are NULL before CUDA 12. */
typedef struct {
    int (*current_context)(Handle *);
    int (*context_id)(Handle, Id *);
    int (*push)(Handle);
    int (*pop)(Handle *);
    int (*exchange_mode)(int *);
    int (*is_capturing)(Handle, int *);
    int (*stream_id)(Handle, Id *);
    int (*stream_context)(Handle, Handle *);
    int (*stream_flags)(Handle, unsigned *);
    int (*create_event)(Handle *, unsigned);
    int (*record)(Handle, Handle);
    int (*query_event)(Handle);
    int (*elapsed)(float *, Handle, Handle);
} Driver;

typedef struct {
    Handle handle;
    Id id;
} Context;

typedef struct {
    Handle event, stream;
    bool checks_stream, checks_thread;
    Id stream_id, required_id;
    /* The answer. With `is_new_stream`, `stream_id` is that of the stream that was found. */
    int64_t recorded_ns;
    Id current_id;
    bool is_new_stream, is_blocking;
} Recording;

typedef struct {
    Handle event, stream, since;
    int64_t patience_ns;
    int64_t recorded_ns, seen_ns, elapsed_ns;
} Probe;

typedef struct {
    Handle event, since;
    int64_t elapsed_ns;
} Pair;

/* The pairs of one stream. The first `read` of them were read, and `code` says why the next was not. */
typedef struct {
    Pair *pairs;
    size_t count, read;
    int code;
    int64_t at_ns;
} Sequence;

#pragma GCC visibility push(hidden)
int gputrace_record(const Driver *driver, Context context, Recording *recording);
int gputrace_create(const Driver *driver, Context context, Handle *events, size_t wanted, size_t *made);
int gputrace_probe(const Driver *driver, Context context, Probe *probe);
void gputrace_read(const Driver *driver, Context context, Sequence *sequences, size_t count);
#pragma GCC visibility pop

#endif
