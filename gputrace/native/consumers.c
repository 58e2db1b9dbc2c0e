/* The twin of `with_items` in gputrace/queue_waits/consumers.py, and the usual course of `Consumer.take` and `give`. */
#include "queue_waits.h"

enum { FEW = 8 };

PyObject *consumer_of_thread(void) {
    OWNED PyObject *consumer = PyObject_GetAttr(bound.of_thread, names.consumer);
    return consumer && !IS(consumer, Consumer) ? wrong_type("a Consumer") : Py_XNewRef(consumer);
}

static int is_among_latest(PyObject *items, PyObject *address) {
    OWNED PyObject *among = Py_NewRef(items);
    for (Py_ssize_t at = Py_MAX(PyList_Size(among) - FEW, 0); at < PyList_Size(among); at++) {
        OWNED PyObject *taken = Py_NewRef(PyList_GetItem(among, at));
        EXPECT(taken, DequeuedItem);
        int is_same = PyObject_RichCompareBool(GET(taken, DequeuedItem, address), address, Py_EQ);
        int is_gone = is_same > 0 ? item_is_gone(taken) : 1;
        if (is_same < 0 || is_gone <= 0) return is_same < 0 || is_gone < 0 ? -1 : 1;
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* Whether `give` may find that the consumer took this item. */
int consumer_may_be_giving(PyObject *consumer, PyObject *address) {
    int is_held = is_among_latest(GET(consumer, Consumer, held), address);
    return is_held ? is_held : is_among_latest(GET(consumer, Consumer, _spent), address);
}

static int begin_round(PyObject *consumer) {
    if (has_items(GET(consumer, Consumer, held))) return done(CALL_METHOD(consumer, names._begin_round));
    OWNED PyObject *spent = Py_NewRef(GET(consumer, Consumer, _spent));
    for (Py_ssize_t at = 0; at < PyList_Size(spent); at++) {
        int64_t kept;
        EXPECT(PyList_GetItem(spent, at), DequeuedItem);
        PyObject *state = GET(PyList_GetItem(spent, at), DequeuedItem, queue_state);
        EXPECT(state, QueueState);
        READ(state, QueueState, kept, &kept);
        WRITE(state, QueueState, kept, kept + 1);
    }
    TRY(give(SLOT(consumer, Consumer, _spent), PyList_New(0)));
    assign(SLOT(consumer, Consumer, surplus), bound.zero);
    assign(SLOT(consumer, Consumer, work), Py_None);
    return 0;
}

int consumer_take(PyObject *consumer, PyObject *item, PyObject *state, PyObject *stamp) {
    EXPECT(consumer, Consumer);
    OWNED PyObject *held = Py_NewRef(GET(consumer, Consumer, held)),
                   *number = Py_NewRef(GET(consumer, Consumer, number));
    OWNED PyObject *taken = item_new(item, state, stamp);
    if (!taken) return -1;
    int is_traced = GET(consumer, Consumer, _is_untraced) == Py_True ? 0 : item_look_inside(taken, item);
    if (is_traced) return Py_MIN(is_traced, 0);
    PyObject *answers = PyTuple_GetItem(stamp, STAMP_ANSWERS);
    int is_result = answers ? PySequence_Contains(answers, number) : -1;
    TRY(is_result);
    assign(SLOT(taken, DequeuedItem, is_result), BOOL(is_result));
    if (has_items(GET(consumer, Consumer, _spent))) TRY(begin_round(consumer));
    bool has_room = GET(state, QueueState, one_at_a_time) == Py_False && PyList_Size(held) < FEW;
    if (!has_room) TRY(done(CALL_METHOD(consumer, names._make_room, state)));
    return PyList_Append(held, taken);
}

static bool has_surplus(PyObject *consumer) { return GET(consumer, Consumer, surplus) != bound.zero; }

PyObject *consumer_with_items(void) {
    OWNED PyObject *own = consumer_of_thread();
    OWNED PyObject *other = own ? PyObject_CallNoArgs(bound.get_consumer_of_task) : NULL;
    if (!other) return NULL;
    bool holds_items = has_items(GET(own, Consumer, held));
    if (GET(own, Consumer, offer) != Py_None) return Py_NewRef(own);
    if (IS(other, Consumer)) {
        bool has_work = has_items(GET(other, Consumer, offer)) || has_items(GET(other, Consumer, held));
        if (has_work || (has_surplus(other) && !holds_items)) return Py_NewRef(other);
    }
    return Py_NewRef(holds_items || has_surplus(own) ? own : Py_None);
}

TWIN(with_items) { return takes(count, 0, 0) ? consumer_with_items() : NULL; }

PyMethodDef gputrace_consumer_twins[] = {ROW("with_items", with_items), LAST_ROW};
