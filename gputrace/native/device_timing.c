/* The twins of `_DeviceObserver`'s methods and of `_device_done` in gputrace/capture/device_timing.py. */
#include "timer.h"

/* A borrowed reference to the module's `_timer`, which is None until the driver has been found. */
static PyObject *find_timer(void) {
    PyObject *timer = PyDict_GetItem(bound.device_globals, names._timer);
    return timer ? timer : Py_None;
}

static int may_use_cuda(void) {
    if (PyDict_GetItem(bound.modules, names.cupy)) return 1;
    OWNED PyObject *torch = Py_XNewRef(PyDict_GetItem(bound.modules, names.torch));
    if (!torch) return 0;
    OWNED PyObject *cuda = PyObject_GetAttr(torch, names.cuda);
    int is_started = cuda ? truth(CALL_METHOD(cuda, names.is_initialized)) : -1;
    return is_started < 0 ? ignore_raised(PyExc_Exception) : is_started;
}

/* `begin`: a new reference to a `Timing` or None. */
static PyObject *begin(PyObject *stream, bool in_coroutine) {
    OWNED PyObject *timer = Py_NewRef(find_timer());
    bool is_named = stream != Py_None && OBJECT(Py_TYPE(stream)) != bound.CurrentOn;
    if (!IS(timer, Timer) || GET(timer, Timer, device_count) == bound.zero || (!is_named && in_coroutine))
        return CALL(bound.begin_timing, stream, BOOL(in_coroutine));
    OWNED PyObject *located =
        is_named ? CALL(bound.locate_stream, stream) : CALL(bound.current_stream, Py_True, stream);
    if (located == Py_None) return is_named ? CALL(bound.begin_timing, stream, BOOL(in_coroutine)) : Py_NewRef(Py_None);
    PyObject *timing = located ? timer_begin(timer, located, is_named) : NULL;
    if (timing || !PyErr_ExceptionMatches(PyExc_Exception)) return timing;
    return none_unless_failed(handle_raised(bound.count_raised));
}

int device_on_start(Span *span, PyObject *stream, bool in_coroutine) {
    bool is_current = stream == Py_None || OBJECT(Py_TYPE(stream)) == bound.CurrentOn;
    int is_wanted = stream == Py_False ? 0 : is_current ? may_use_cuda() : 1;
    EXPECT(bound.buffer, Buffer);
    if (is_wanted > 0 && !is_text(GET(bound.buffer, Buffer, gpu_timing), names.all))
        is_wanted = truth(CALL(bound.is_wanted, span));
    if (is_wanted <= 0) return is_wanted;
    OWNED PyObject *timing = begin(stream, in_coroutine);
    if (!timing) return -1;
    return timing == Py_None ? 0 : give(&span->timings, PyTuple_Pack(1, timing));
}

static int take_times(Span *span, PyObject *times) {
    PyObject *end_ns = PyTuple_GetItem(times, TIMES_END);
    if (!end_ns) return -1;
    if (span->stage >= SENT) return 0;
    span->detailed = true;
    assign(&span->device, times);
    TRY(span_release(span, bound.DEVICE, end_ns));
    return span->stage == WAITING ? buffer_notice(span) : 0;
}

/* The poller's callback, which is bound to the span. */
static PyObject *device_read(PyObject *span, PyObject *outcome) {
    if (OBJECT(Py_TYPE(outcome)) != bound.Times) return CALL(bound.device_failed, span, outcome);
    return none_unless_failed(take_times((Span *)span, outcome));
}

static PyMethodDef device_read_definition = {"device_read", device_read, METH_O, NULL};

int device_on_end(Span *span) {
    if (is_unset(span->timings)) return 0;
    unsigned long thread;
    TRY(timer_find_thread(&thread));
    OWNED PyObject *timings = Py_NewRef(span->timings), *timer = Py_NewRef(find_timer());
    PyObject *timing =
        PyTuple_CheckExact(timings) && PyTuple_Size(timings) == 1 ? PyTuple_GetItem(timings, 0) : Py_None;
    if (span->stage != RUNNING || !timer_can_end(timer, timing, thread)) return done(CALL(bound.end_timings, span));
    OWNED PyObject *callback = PyCFunction_New(&device_read_definition, OBJECT(span));
    TRY(callback ? span_keep_open(span, bound.DEVICE) : -1);
    /* Those allocations may have let another thread take the last event. */
    if (span->timings != timings || !timer_can_end(timer, timing, thread)) return done(CALL(bound.end_timings, span));
    OWNED PyObject *event = timer_take_event(timing);
    if (!event) return -1;
    assign(&span->timings, bound.empty);
    int code;
    TRY(poller_expect(GET(timing, Timing, interval), callback));
    TRY(timer_end(timer, timing, event, &code));
    if (!code) {
        /* The poller holds these until the work is done, so no collection need visit them. `deliver` decides anew. */
        PyObject *held[] = {OBJECT(span), callback, span->waits};
        for (Py_ssize_t at = 0; span->stage == RUNNING && at < COUNT(held); at++)
            if (PyObject_GC_IsTracked(held[at])) PyObject_GC_UnTrack(held[at]);
        return poller_attend();
    }
    OWNED PyObject *number = PyLong_FromLong(code);
    return number ? done(CALL(bound.end_refused, span, timing, event, number)) : -1;
}

TWIN(on_start) {
    if (!takes(count, 3, 3)) return NULL;
    if (args[0] == Py_None) return Py_NewRef(Py_None);
    return as_span(args[0]) ? none_unless_failed(device_on_start((Span *)args[0], args[1], args[2] == Py_True)) : NULL;
}

TWIN(on_end) {
    return takes(count, 1, 1) && as_span(args[0]) ? none_unless_failed(device_on_end((Span *)args[0])) : NULL;
}

PyMethodDef gputrace_device_twins[] = {
    ROW("_DeviceObserver.on_start", on_start), ROW("_DeviceObserver.on_end", on_end), LAST_ROW,
};
