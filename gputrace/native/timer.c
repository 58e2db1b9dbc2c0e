/* `Timer.begin` and `Timer.end` of gputrace/cuda/timer.py, for a stream whose route is known and in good order.
 * Finding a route, a cap, a barrier, a green context and each answer but success are left to Python. */
#include "timer.h"

enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

static int read_id(PyObject *number, Id *id) {
    if (!PyLong_CheckExact(number)) return wrong_type("an int"), -1;
    *id = PyLong_AsUnsignedLongLongMask(number);
    return 0;
}

int timer_find_thread(unsigned long *thread) {
    Id id = PyThread_get_thread_ident();
    if (bound.get_ident != Py_None && !PyCFunction_CheckExact(bound.get_ident)) {
        OWNED PyObject *number = PyObject_CallNoArgs(bound.get_ident);
        TRY(number ? read_id(number, &id) : -1);
    }
    *thread = (unsigned long)id;
    return 0;
}

/* Whether a context can give an event now, and no rule keeps one off this stream. */
static bool is_ready(PyObject *timer, PyObject *context, bool is_default) {
    if (!IS(context, Context) || !driver_of(GET(timer, Timer, _calls))) return false;
    if (GET(context, Context, error) != Py_None) return false;
    if (is_default && GET(context, Context, has_blocking_stream) != Py_False) return false;
    PyObject *pool = GET(context, Context, pool);
    PyObject *free = IS(pool, EventPool) ? GET(pool, EventPool, _free) : Py_None;
    return PyList_CheckExact(free) && PyList_Size(free);
}

/* `EventPool.take`, straight after `is_ready`. */
static PyObject *take_event(PyObject *context) {
    PyObject *free = GET(GET(context, Context, pool), EventPool, _free);
    Py_ssize_t last = PyList_Size(free) - 1;
    OWNED PyObject *event = Py_XNewRef(PyList_GetItem(free, last));
    return !event || PyList_SetSlice(free, last, last + 1, NULL) < 0 ? NULL : Py_NewRef(event);
}

static int record(PyObject *timer, PyObject *context, PyObject *event, Recording *recording, int *code) {
    Id event_handle, handle, id;
    TRY(read_id(event, &event_handle));
    TRY(read_id(GET(context, Context, handle), &handle));
    TRY(read_id(GET(context, Context, id), &id));
    OWNED PyObject *calls = Py_NewRef(GET(timer, Timer, _calls));
    const Driver *driver = driver_of(calls);
    if (!driver) return wrong_type("the extension's EventCalls"), -1;
    recording->event = (Handle)(uintptr_t)event_handle;
    Py_BEGIN_ALLOW_THREADS
    *code = gputrace_record(driver, (Context){(Handle)(uintptr_t)handle, id}, recording);
    Py_END_ALLOW_THREADS
    return 0;
}

/* The route that a handle last took, or None. A default stream's goes by the context that is noted for the thread. */
static PyObject *known_route(PyObject *timer, PyObject *located, Recording *recording) {
    Id handle;
    OWNED PyObject *key = Py_XNewRef(PyTuple_GetItem(located, 0));
    if (!key || read_id(key, &handle) < 0) return NULL;
    recording->stream = (Handle)(uintptr_t)handle;
    if ((recording->checks_thread = handle <= PER_THREAD_STREAM)) {
        OWNED PyObject *thread = Py_NewRef(GET(timer, Timer, _thread));
        OWNED PyObject *id = PyObject_GetAttr(thread, names.context_id);
        if (!id || read_id(id, &recording->required_id) < 0) return NULL;
        if (give(&key, PyTuple_Pack(3, key, PyTuple_GetItem(located, 1), id)) < 0) return NULL;
    }
    PyObject *routes = GET(timer, Timer, _routes);
    PyObject *route = IS(routes, Routes) ? PyDict_GetItem(GET(routes, Routes, known), key) : NULL;
    return Py_NewRef(route && IS(route, StreamRoute) && GET(route, StreamRoute, green) == Py_None ? route : Py_None);
}

static int has_room(PyObject *timeline, Recording *recording) {
    int64_t pending, most;
    if (!IS(timeline, Timeline)) return 0;
    READ(timeline, Timeline, pending, &pending);
    TRY(read_integer(bound.MOST_PENDING, &most));
    TRY(read_id(GET(timeline, Timeline, stream_id), &recording->stream_id));
    return pending < most;
}

static PyObject *new_timing(PyObject *context, PyObject *timeline, Interval *interval, PyObject *located,
                            bool is_default) {
    PyObject *timing = new_instance(bound.Timing);
    if (!timing) return NULL;
    assign(SLOT(timing, Timing, context), context);
    assign(SLOT(timing, Timing, green), Py_None);
    assign(SLOT(timing, Timing, timeline), timeline);
    assign(SLOT(timing, Timing, interval), OBJECT(interval));
    assign(SLOT(timing, Timing, handle), PyTuple_GetItem(located, 0));
    assign(SLOT(timing, Timing, owner), PyTuple_GetItem(located, 2));
    assign(SLOT(timing, Timing, is_open), Py_True);
    assign(SLOT(timing, Timing, is_default), BOOL(is_default));
    return timing;
}

PyObject *timer_begin(PyObject *timer, PyObject *located, bool is_named) {
    Recording recording = {.checks_stream = true};
    if (!IS(timer, Timer) || !PyTuple_Check(located) || PyTuple_Size(located) != 3)
        return wrong_type("a located stream");
    unsigned long thread;
    OWNED PyObject *route = timer_find_thread(&thread) < 0 ? NULL : known_route(timer, located, &recording);
    if (!route) return NULL;
    OWNED PyObject *context = Py_NewRef(route == Py_None ? route : GET(route, StreamRoute, context));
    OWNED PyObject *timeline = Py_NewRef(route == Py_None ? route : GET(route, StreamRoute, timeline));
    bool is_default = (uintptr_t)recording.stream <= LEGACY_STREAM && !is_named;
    int code, is_usual = is_ready(timer, context, is_default) ? has_room(timeline, &recording) : 0;
    if (is_usual < 0) return NULL;
    if (!is_usual) return CALL_METHOD(timer, names.begin, located, BOOL(is_named), Py_True, bound.zero);
    OWNED PyObject *event = take_event(context);
    if (!event || record(timer, context, event, &recording, &code) < 0) return NULL;
    if (code || recording.is_new_stream) {
        OWNED PyObject *answer = answer_of(code, &recording);
        return answer ? CALL_METHOD(timer, names.resume_begin, route, located, BOOL(is_named), event, answer) : NULL;
    }
    if (GET(timeline, Timeline, is_blocking) == Py_True) {
        assign(SLOT(context, Context, has_blocking_stream), Py_True);
        assign(SLOT(context, Context, pool_has_blocking_stream), Py_True);
    }
    OWNED Interval *interval = interval_new(thread, event, recording.recorded_ns, CHOSEN);
    OWNED PyObject *timing = interval ? new_timing(context, timeline, interval, located, is_default) : NULL;
    return !timing || timeline_mark(timeline, START, interval) < 0 ? NULL : Py_NewRef(timing);
}

/* Whether `timer_end` can end this timing now. */
bool timer_can_end(PyObject *timer, PyObject *timing, unsigned long thread) {
    if (!IS(timer, Timer) || !IS(timing, Timing) || GET(timing, Timing, green) != Py_None) return false;
    Interval *interval = (Interval *)GET(timing, Timing, interval);
    if (!Py_IS_TYPE(OBJECT(interval), gputrace_interval)) return false;
    return is_event(interval->start) && interval->basis != SUSPECTED && interval->thread == thread
           && is_ready(timer, GET(timing, Timing, context), GET(timing, Timing, is_default) == Py_True);
}

PyObject *timer_take_event(PyObject *timing) { return take_event(GET(timing, Timing, context)); }

/* Record the second event. Unless the driver's `code` is 0, the timing stays open. */
int timer_end(PyObject *timer, PyObject *timing, PyObject *event, int *code) {
    Id handle;
    OWNED PyObject *context = Py_NewRef(GET(timing, Timing, context)),
                   *timeline = Py_NewRef(GET(timing, Timing, timeline));
    OWNED Interval *interval = (Interval *)Py_XNewRef(OBJECT(as_interval(GET(timing, Timing, interval))));
    if (!interval) return -1;
    EXPECT(context, Context);
    TRY(read_id(GET(timing, Timing, handle), &handle));
    Recording recording = {.stream = (Handle)(uintptr_t)handle};
    TRY(timeline_mark(timeline, END, interval));
    TRY(record(timer, context, event, &recording, code));
    if (*code) return 0;
    assign(SLOT(timing, Timing, is_open), Py_False);
    interval->end_recorded_ns = recording.recorded_ns;
    assign(&interval->end, event);
    PyObject *reader = GET(timer, Timer, reader);
    EXPECT(reader, Reader);
    return PyDict_SetItem(GET(reader, Reader, busy), timeline, context);
}

TWIN(finalise_timing) {
    if (!takes(count, 0, 0)) return NULL;
    return IS(self, Timing) && GET(self, Timing, is_open) != Py_True ? Py_NewRef(Py_None)
                                                                     : CALL_METHOD(self, names.drop);
}

PyMethodDef gputrace_timer_twins[] = {ROW("Timing.__del__", finalise_timing), LAST_ROW};
