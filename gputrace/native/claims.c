/* The twin of `Consumer.claim` in gputrace/queue_waits/consumers.py. Python chooses among several items. */
#include "queue_waits.h"

/* `matching.is_argument`, which is called itself unless there are no arguments or the item is plainly the first. */
static int is_argument(PyObject *taken, bool is_lent, PyObject *args, PyObject *kwargs) {
    Py_ssize_t count = PyTuple_Size(args);
    TRY(count);
    bool has_none = !count && PyDict_CheckExact(kwargs) && !PyDict_Size(kwargs);
    if (has_none && GET(taken, DequeuedItem, kind) != OBJECT(&PyTuple_Type)) return 0;
    int is_first = count && !is_lent ? item_is(taken, PyTuple_GetItem(args, 0)) : 0;
    return is_first ? is_first : truth(CALL(bound.is_argument, taken, args, kwargs));
}

static int lends(PyObject *state) {
    int64_t returned, kept;
    EXPECT(state, QueueState);
    READ(state, QueueState, returned, &returned);
    READ(state, QueueState, kept, &kept);
    return returned > kept;
}

static int note_served(PyObject *consumer, PyObject *stamp) {
    OWNED PyObject *number = Py_NewRef(GET(consumer, Consumer, number));
    PyObject *producer = PyTuple_GetItem(stamp, STAMP_PRODUCER);
    int is_own = producer ? PyObject_RichCompareBool(producer, number, Py_EQ) : -1;
    TRY(is_own);
    if (is_own) return give(SLOT(consumer, Consumer, served), Py_NewRef(bound.NOBODY));
    OWNED PyObject *producers = PyTuple_Pack(1, producer);
    return give(SLOT(consumer, Consumer, served), producers ? PyFrozenSet_New(producers) : NULL);
}

/* `stamp` is known to have its fields, and `state` its class. */
static PyObject *arrival_of(PyObject *taken, PyObject *stamp, PyObject *state, bool is_inferred) {
    OWNED PyObject *dequeued_ns = Py_NewRef(GET(taken, DequeuedItem, dequeued_ns));
    OWNED PyObject *pool = Py_NewRef(GET(state, QueueState, pool)), *name = Py_NewRef(GET(state, QueueState, name));
    PyObject *enqueued_ns = PyTuple_GetItem(stamp, STAMP_ENQUEUED), *parent = PyTuple_GetItem(stamp, STAMP_PARENT);
    return new_named_tuple(bound.Arrival,
                           PyTuple_Pack(7, enqueued_ns, dequeued_ns, parent, pool, BOOL(is_inferred), name, Py_None));
}

static int claim_only_item(PyObject *consumer, PyObject *args, PyObject *kwargs, PyObject **waits) {
    OWNED PyObject *taken = Py_NewRef(PyList_GetItem(GET(consumer, Consumer, held), 0));
    EXPECT(taken, DequeuedItem);
    TRY(PyList_SetSlice(GET(consumer, Consumer, held), 0, 1, NULL));
    TRY(give(SLOT(consumer, Consumer, _spent), list_of(Py_NewRef(taken))));
    assign(SLOT(consumer, Consumer, _is_untraced), Py_False);
    OWNED PyObject *state = Py_NewRef(GET(taken, DequeuedItem, queue_state)),
                   *stamp = Py_NewRef(GET(taken, DequeuedItem, stamp));
    int is_lent = lends(state), is_given = is_lent < 0 ? -1 : is_argument(taken, is_lent, args, kwargs);
    TRY(is_given);
    if (!is_given) assign(SLOT(consumer, Consumer, surplus), bound.zero);
    if (!is_given && is_lent) {
        assign(SLOT(consumer, Consumer, served), bound.NOBODY);
        return give(waits, PyList_New(0));
    }
    TRY(note_served(consumer, stamp));
    return give(waits, list_of(arrival_of(taken, stamp, state, !is_given)));
}

static int claim(PyObject *consumer, PyObject *label, PyObject *size, PyObject *args, PyObject *kwargs,
                 PyObject **waits) {
    int is_inside = inside_explicit_task();
    if (is_inside) return is_inside < 0 ? -1 : give(waits, PyList_New(0));
    if (GET(consumer, Consumer, offer) != Py_None) {
        assign(waits, GET(consumer, Consumer, offer));
        assign(SLOT(consumer, Consumer, offer), GET(consumer, Consumer, standing));
        return 0;
    }
    PyObject *held = GET(consumer, Consumer, held);
    if (PyList_CheckExact(held) && PyList_Size(held) == 1) return claim_only_item(consumer, args, kwargs, waits);
    return give(waits, CALL_METHOD(consumer, names._claim_some, label, size, args, kwargs));
}

PyObject *consumer_claim(PyObject *consumer, PyObject *label, PyObject *size, PyObject *args, PyObject *kwargs) {
    OWNED PyObject *waits = NULL;
    if (!IS(consumer, Consumer)) return wrong_type("a Consumer");
    if (claim(consumer, label, size, args, kwargs, &waits) == 0) return Py_NewRef(waits);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    Raised raised = catch_raised();
    if (done(CALL_METHOD(consumer, names.drop)) < 0) PyErr_Clear();
    raise_again(raised);
    return handle_raised(bound.report_raised) < 0 ? NULL : PyList_New(0);
}

TWIN(claim) { return takes(count, 4, 4) ? consumer_claim(self, args[0], args[1], args[2], args[3]) : NULL; }

PyMethodDef gputrace_claim_twins[] = {ROW("Consumer.claim", claim), LAST_ROW};
