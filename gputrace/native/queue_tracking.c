/* The twins of `before_put`, `before_get` and `after_get` in gputrace/queue_waits/tracking.py. */
#include "queue_waits.h"

/* A new reference to a queue's state, or to None if it has not been used. */
static PyObject *state_of(PyObject *queue) {
    OWNED PyObject *address = PyLong_FromVoidPtr(queue);
    PyObject *state = address ? PyDict_GetItem(bound.queue_states, address) : NULL;
    return !address ? NULL : Py_NewRef(state && IS(state, QueueState) ? state : Py_None);
}

static PyObject *state_in_use(PyObject *queue) {
    OWNED PyObject *state = state_of(queue);
    if (state == Py_None && give(&state, CALL(bound.first_use, queue)) < 0) return NULL;
    return state && !IS(state, QueueState) ? wrong_type("a QueueState") : Py_XNewRef(state);
}

static bool is_on(void) { return IS(bound.buffer, Buffer) && GET(bound.buffer, Buffer, on) == Py_True; }
static bool is_followed(PyObject *item) { return item != Py_None && OBJECT(Py_TYPE(item)) != bound.LogRecord; }
static int report_if_failed(int status) {
    return status < 0 && PyErr_ExceptionMatches(PyExc_Exception) ? handle_raised(bound.report_raised) : status;
}

static int has_surroundings(void) {
    OWNED PyObject *scope = get_innermost();
    if (scope != Py_None) return scope ? 1 : -1;
    EXPECT(bound.otel, Otel);
    OWNED PyObject *current = Py_NewRef(GET(bound.otel, Otel, current));
    return truth(PyObject_CallNoArgs(current));
}

static PyObject *stamp_of(PyObject *item, PyObject *address, PyObject *state, PyObject *consumer) {
    int is_unusual = IS(consumer, Consumer) ? consumer_may_be_giving(consumer, address) : 1;
    if (is_unusual) return is_unusual < 0 ? NULL : CALL(bound.stamp_of, item, state, consumer);
    int has_parent = has_surroundings();
    OWNED PyObject *parent = has_parent < 0 ? NULL : has_parent ? CALL(bound.parent_of_items) : Py_NewRef(Py_None);
    OWNED PyObject *now = parent ? stamp_now() : NULL;
    OWNED PyObject *number = Py_NewRef(GET(consumer, Consumer, number)),
                   *served = Py_NewRef(GET(consumer, Consumer, served));
    return now ? new_named_tuple(bound.Stamp, PyTuple_Pack(4, now, parent, number, served)) : NULL;
}

/* `QueueState.stamp`, which is called itself unless this is the item's only stamp and none can be stale. */
static int note_stamp(PyObject *state, PyObject *address, PyObject *stamp, PyObject *depth) {
    int64_t items = 0, slack, most;
    TRY(read_integer(bound.STAMPS_SLACK, &slack));
    TRY(read_integer(bound.MOST_STAMPS, &most));
    if (depth != Py_None) TRY(read_integer(depth, &items));
    OWNED PyObject *stamps = Py_NewRef(GET(state, QueueState, _stamps));
    if (depth != Py_None && items < most && PyDict_Size(stamps) <= items + slack && !PyDict_Contains(stamps, address))
        return PyDict_SetItem(stamps, address, stamp);
    return PyErr_Occurred() ? -1 : done(CALL_METHOD(state, names.stamp, address, stamp, depth));
}

static int before_put(PyObject *queue, PyObject *item, PyObject *measure, bool is_asyncio, PyObject **stamped) {
    OWNED PyObject *state = state_in_use(queue);
    if (!state || GET(state, QueueState, ignored) == Py_True) return state ? 0 : -1;
    OWNED PyObject *consumer = is_asyncio ? PyObject_CallNoArgs(bound.get_consumer_of_task) : consumer_of_thread();
    OWNED PyObject *address = consumer ? PyLong_FromVoidPtr(item) : NULL;
    OWNED PyObject *stamp = address ? stamp_of(item, address, state, consumer) : NULL;
    OWNED PyObject *depth = stamp ? CALL(measure, queue) : NULL;
    TRY(depth ? note_stamp(state, address, stamp, depth) : -1);
    assign(stamped, state);
    return 0;
}

TWIN(before_put) {
    if (!takes(count, 4, 4)) return NULL;
    OWNED PyObject *state = Py_NewRef(Py_None);
    if (!is_followed(args[1]) || !is_on()) return Py_NewRef(state);
    return report_if_failed(before_put(args[0], args[1], args[2], args[3] == Py_True, &state)) < 0 ? NULL
                                                                                                   : Py_NewRef(state);
}

TWIN(before_get) {
    OWNED PyObject *state = takes(count, 1, 1) ? state_in_use(args[0]) : NULL;
    OWNED PyObject *thread = state ? PyLong_FromUnsignedLong(PyThread_get_thread_ident()) : NULL;
    if (!thread) return NULL;
    bool is_settled = GET(state, QueueState, pool) != Py_None || GET(state, QueueState, ignored) == Py_True;
    int is_known = is_settled ? 1 : PySet_Contains(GET(state, QueueState, _consumers), thread);
    if (is_known < 0) return NULL;
    return is_known && GET(state, QueueState, one_at_a_time) == Py_False ? Py_NewRef(Py_None)
                                                                         : CALL(bound.note_getter, state);
}

/* `QueueState.unstamp`, which is called itself unless the item has just one stamp. */
static PyObject *unstamp(PyObject *state, PyObject *item, PyObject *is_newest) {
    OWNED PyObject *address = PyLong_FromVoidPtr(item), *stamps = Py_NewRef(GET(state, QueueState, _stamps));
    if (!address) return NULL;
    OWNED PyObject *stamp = Py_XNewRef(PyDict_GetItem(stamps, address));
    if (!stamp || OBJECT(Py_TYPE(stamp)) != bound.Stamp) return CALL_METHOD(state, names.unstamp, address, is_newest);
    if (PyDict_DelItem(stamps, address) < 0) return NULL;
    if (!PyDict_Size(stamps)) PyDict_Clear(stamps);
    return Py_NewRef(stamp);
}

static int after_get(PyObject *state, PyObject *item, PyObject *is_newest, PyObject *asyncio_get, bool is_prefetched) {
    OWNED PyObject *stamp = unstamp(state, item, is_newest);
    int is_skipped = !stamp ? -1 : is_prefetched || !is_on() ? 1 : inside_explicit_task();
    if (is_skipped) return Py_MIN(is_skipped, 0);
    OWNED PyObject *consumer =
        asyncio_get == Py_None ? consumer_of_thread() : CALL(bound.asyncio_consumer, asyncio_get);
    return consumer ? consumer_take(consumer, item, state, stamp) : -1;
}

TWIN(after_get) {
    OWNED PyObject *state = takes(count, 3, 5) ? state_of(args[0]) : NULL;
    if (!state) return NULL;
    if (state == Py_None || GET(state, QueueState, ignored) == Py_True || !is_followed(args[1]))
        return Py_NewRef(Py_None);
    int status = after_get(state, args[1], args[2], count > 3 ? args[3] : Py_None, count > 4 && args[4] == Py_True);
    return none_unless_failed(report_if_failed(status));
}

PyMethodDef gputrace_tracking_twins[] = {
    ROW("before_put", before_put), ROW("before_get", before_get), ROW("after_get", after_get), LAST_ROW,
};
