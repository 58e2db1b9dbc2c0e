/* The twin of `begin_call` in gputrace/capture/calls.py. Python begins a batch. */
#include "labels.h"
#include "queue_waits.h"

typedef struct {
    PyObject *site, *labels, *args, *kwargs, *holds_executor, *in_coroutine, *hold;
} Call;

/* Here and below, `call.labels` is known to be a tuple with all its places. */
static int enter(PyObject *span, Call call) {
    PyObject *stream = PyTuple_GetItem(call.labels, STREAM);
    return span_enter((Span *)span, stream, call.holds_executor == Py_True, call.in_coroutine == Py_True);
}

/* Before it calls Python, each of the next two makes the test with which its reference would return at once. */
static int release_worker_loop(PyObject *worker) {
    return GET(worker, Worker, holder) == Py_None ? 0 : done(PyObject_CallNoArgs(bound.release_worker_loop));
}

static PyObject *site_of_work(PyObject *site, PyObject *arrival, PyObject *worker) {
    PyObject *pool = PyTuple_GetItem(arrival, ARRIVAL_POOL);
    if (!pool) return NULL;
    bool has_pool = pool != Py_None || GET(worker, Worker, pool) != Py_None;
    return has_pool ? CALL(bound.site_of_work, site, arrival) : Py_NewRef(site);
}

static PyObject *start_waited(PyObject *site, PyObject *labels, PyObject *arrival) {
    PyObject *inferred = PyTuple_GetItem(arrival, ARRIVAL_INFERRED);
    Span *span = inferred ? span_start(site, labels, PyTuple_GetItem(arrival, ARRIVAL_PARENT), bound.Span) : NULL;
    if (!span) return NULL;
    assign(&span->enqueued_ns, PyTuple_GetItem(arrival, ARRIVAL_ENQUEUED));
    assign(&span->dequeued_ns, PyTuple_GetItem(arrival, ARRIVAL_DEQUEUED));
    if (inferred == Py_True) span->detailed = true, assign(&span->queue_inferred, Py_True);
    return OBJECT(span);
}

static int begin_for_one(PyObject *consumer, PyObject *arrival, Call call, PyObject **begun) {
    OWNED PyObject *current = PyObject_GetAttr(bound.this_thread, names.current);
    PyObject *worker = current ? PyTuple_GetItem(current, 1) : NULL;
    if (!worker) return -1;
    EXPECT(worker, Worker);
    TRY(release_worker_loop(worker));
    OWNED PyObject *site = site_of_work(call.site, arrival, worker);
    TRY(give(begun, site ? start_waited(site, call.labels, arrival) : NULL));
    assign(SLOT(consumer, Consumer, work), *begun);
    return enter(*begun, call);
}

/* Begin the span of a call for items that its consumer holds, if there are any. */
static int begin_for_held(Call call, PyObject **begun) {
    if (PyDict_GetItem(bound.consumer_globals, names.is_tracking) != Py_True) return 0;
    OWNED PyObject *consumer = consumer_with_items();
    if (!consumer || consumer == Py_None) return consumer ? 0 : -1;
    EXPECT(call.site, Site);
    OWNED PyObject *label = Py_NewRef(GET(call.site, Site, label));
    OWNED PyObject *waits = consumer_claim(consumer, label, PyTuple_GetItem(call.labels, SIZE), call.args, call.kwargs);
    Py_ssize_t count = waits ? PyList_Size(waits) : -1;
    if (count <= 0) return (int)count;
    if (count > 1)
        return give(begun, CALL(bound.begin_for_all, waits, call.site, call.labels, call.holds_executor,
                                call.in_coroutine));
    OWNED PyObject *arrival = Py_NewRef(PyList_GetItem(waits, 0));
    return begin_for_one(consumer, arrival, call, begun);
}

static int check_stream(Span *span, Call call, PyObject *stream) {
    int64_t skipped;
    EXPECT(span->site, Site);
    READ(span->site, Site, checks_to_skip, &skipped);
    if (skipped <= 0) return done(CALL(bound.check_stream, span, call.args, call.kwargs, stream));
    WRITE(span->site, Site, checks_to_skip, skipped - 1);
    return 0;
}

static int begin_call(Call call, PyObject **begun) {
    TRY(check_room());
    PyObject *stream = PyTuple_GetItem(call.labels, STREAM);
    int hold = stream ? PyObject_IsTrue(call.hold) : -1;
    TRY(hold);
    if (!hold) TRY(begin_for_held(call, begun));
    if (!*begun || *begun == Py_None) {
        TRY(give(begun, OBJECT(span_start(call.site, call.labels, Py_None, bound.Span))));
        if (hold) TRY(done(CALL(bound.hold_open, *begun)));
        TRY(enter(*begun, call));
    }
    Span *span = as_span(*begun);
    if (!span) return -1;
    return is_unset(span->timings) || check_stream(span, call, stream) == 0 ? 0 : span_leave_raising(span);
}

TWIN(begin_call) {
    if (!takes(count, 4, 7)) return NULL;
    Call call = {
        args[0], args[1], args[2], args[3],
        .holds_executor = count > 4 ? args[4] : Py_True,
        .in_coroutine = count > 5 ? args[5] : Py_False,
        .hold = count > 6 ? args[6] : Py_False,
    };
    OWNED PyObject *span = NULL;
    return begin_call(call, &span) < 0 ? NULL : Py_NewRef(span);
}

PyMethodDef gputrace_call_twins[] = {ROW("begin_call", begin_call), LAST_ROW};
