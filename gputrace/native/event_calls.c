/* The type `EventCalls`: each method converts its arguments, and releases the GIL once around cuda_events.c. */
#include "timer.h"

enum { MOST_CREATED = 512 };

typedef struct {
    PyObject_HEAD
    Driver driver;
} EventCalls;

typedef struct {
    Context context;
    Sequence *sequences;
    size_t count;
} Request;

#define DRIVER(self) (&((EventCalls *)(self))->driver)

/* A converter for "O&". */
static int to_handle(PyObject *number, Handle *handle) {
    *handle = PyLong_AsVoidPtr(number);
    return *handle || !PyErr_Occurred();
}

static int to_optional_id(PyObject *number, bool *is_given, Id *id) {
    *is_given = number != Py_None;
    *id = *is_given ? PyLong_AsUnsignedLongLong(number) : 0;
    return !PyErr_Occurred();
}

static int find_function(PyObject *addresses, const char *name, bool is_optional, Handle *function) {
    PyObject *address = PyDict_GetItemString(addresses, name);
    *function = NULL;
    if (address && !to_handle(address, function)) return 0;
    if (!*function && !is_optional) PyErr_Format(PyExc_ValueError, "the address of %s is missing", name);
    return *function || is_optional;
}

static PyObject *new_calls(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *addresses;
    Driver driver;
    Handle function;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &addresses)) return NULL;
#define FIND(name, is_optional) \
    if (!find_function(addresses, #name, is_optional, &function)) return NULL; \
    driver.name = function
    FIND(current_context, false);
    FIND(context_id, true);
    FIND(push, false);
    FIND(pop, false);
    FIND(exchange_mode, false);
    FIND(is_capturing, false);
    FIND(stream_id, true);
    FIND(stream_context, false);
    FIND(stream_flags, false);
    FIND(create_event, false);
    FIND(record, false);
    FIND(query_event, false);
    FIND(elapsed, false);
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self) *DRIVER(self) = driver;
    return self;
}

const Driver *driver_of(PyObject *calls) {
    return PyType_GetSlot(Py_TYPE(calls), Py_tp_new) == (void *)new_calls ? DRIVER(calls) : NULL;
}

/* What `record` returns. */
PyObject *answer_of(int code, const Recording *r) {
    long long recorded_ns = r->recorded_ns;
    if (!r->is_new_stream) return Py_BuildValue("iLKO", code, recorded_ns, r->current_id, Py_None);
    return Py_BuildValue("iLK(KO)", code, recorded_ns, r->current_id, r->stream_id, BOOL(r->is_blocking));
}

static PyObject *record(PyObject *self, PyObject *args) {
    Context context;
    Recording r = {0};
    PyObject *stream_id, *required_id;
    if (!PyArg_ParseTuple(args, "O&KO&O&OO", to_handle, &context.handle, &context.id, to_handle, &r.event, to_handle,
                          &r.stream, &stream_id, &required_id)
        || !to_optional_id(stream_id, &r.checks_stream, &r.stream_id)
        || !to_optional_id(required_id, &r.checks_thread, &r.required_id))
        return NULL;
    int code;
    Py_BEGIN_ALLOW_THREADS
    code = gputrace_record(DRIVER(self), context, &r);
    Py_END_ALLOW_THREADS
    return answer_of(code, &r);
}

/* Put a new reference in a new list. If it is NULL, release the list and return NULL. */
static PyObject *fill(PyObject *list, size_t at, PyObject *item) {
    if (!item || PyList_SetItem(list, (Py_ssize_t)at, item) < 0) Py_CLEAR(list);
    return list;
}

static PyObject *create(PyObject *self, PyObject *args) {
    Context context;
    Py_ssize_t wanted;
    if (!PyArg_ParseTuple(args, "O&Kn", to_handle, &context.handle, &context.id, &wanted)) return NULL;
    wanted = Py_MAX(0, Py_MIN(wanted, MOST_CREATED));
    Handle events[MOST_CREATED];
    size_t made;
    int code;
    Py_BEGIN_ALLOW_THREADS
    code = gputrace_create(DRIVER(self), context, events, (size_t)wanted, &made);
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New((Py_ssize_t)made);
    for (size_t at = 0; list && at < made; at++) list = fill(list, at, PyLong_FromVoidPtr(events[at]));
    return Py_BuildValue("iN", code, list);
}

static PyObject *probe(PyObject *self, PyObject *args) {
    Context context;
    Probe p = {0};
    int patience_ns;
    if (!PyArg_ParseTuple(args, "O&KO&O&O&i", to_handle, &context.handle, &context.id, to_handle, &p.event, to_handle,
                          &p.stream, to_handle, &p.since, &patience_ns))
        return NULL;
    p.patience_ns = patience_ns;
    int code;
    Py_BEGIN_ALLOW_THREADS
    code = gputrace_probe(DRIVER(self), context, &p);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("iLLL", code, (long long)p.recorded_ns, (long long)p.seen_ns, (long long)p.elapsed_ns);
}

/* Zeroed memory for `count` items. It sets an exception if it returns NULL, or passes on that of a negative count. */
static void *allocate(Py_ssize_t count, size_t size) {
    void *memory = count < 0 ? NULL : PyMem_Calloc((size_t)count, size);
    if (!memory && count >= 0) PyErr_NoMemory();
    return memory;
}

static int parse_sequence(PyObject *handles, Sequence *sequence) {
    Py_ssize_t length = PyList_Size(handles);
    if (!(sequence->pairs = allocate(length < 0 ? length : length / 2, sizeof(Pair)))) return 0;
    sequence->count = (size_t)length / 2;
    for (Py_ssize_t at = 0; at < length / 2; at++) {
        PyObject *event = PyList_GetItem(handles, 2 * at), *since = PyList_GetItem(handles, 2 * at + 1);
        if (!since || !to_handle(event, &sequence->pairs[at].event) || !to_handle(since, &sequence->pairs[at].since))
            return 0;
    }
    return 1;
}

static int parse_request(PyObject *given, Request *request) {
    PyObject *sequences;
    if (!given
        || !PyArg_ParseTuple(given, "O&KO!", to_handle, &request->context.handle, &request->context.id, &PyList_Type,
                             &sequences))
        return 0;
    Py_ssize_t count = PyList_Size(sequences);
    if (!(request->sequences = allocate(count, sizeof(Sequence)))) return 0;
    request->count = (size_t)count;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *handles = PyList_GetItem(sequences, at);
        if (!handles || !parse_sequence(handles, &request->sequences[at])) return 0;
    }
    return 1;
}

static PyObject *build_reading(const Sequence *sequence) {
    PyObject *list = PyList_New((Py_ssize_t)sequence->read);
    for (size_t at = 0; list && at < sequence->read; at++)
        list = fill(list, at, PyLong_FromLongLong(sequence->pairs[at].elapsed_ns));
    return Py_BuildValue("iLN", sequence->code, (long long)sequence->at_ns, list);
}

static PyObject *build_readings(const Request *request) {
    PyObject *list = PyList_New((Py_ssize_t)request->count);
    for (size_t at = 0; list && at < request->count; at++)
        list = fill(list, at, build_reading(&request->sequences[at]));
    return list;
}

static PyObject *read_events(PyObject *self, PyObject *given) {
    Py_ssize_t count = PyList_Size(given), parsed = 0;
    Request *requests = allocate(count, sizeof(Request));
    if (!requests) return NULL;
    PyObject *list = NULL;
    while (parsed < count && parse_request(PyList_GetItem(given, parsed), &requests[parsed])) parsed++;
    if (parsed == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t at = 0; at < count; at++)
            gputrace_read(DRIVER(self), requests[at].context, requests[at].sequences, requests[at].count);
        Py_END_ALLOW_THREADS
        list = PyList_New(count);
        for (Py_ssize_t at = 0; list && at < count; at++) list = fill(list, (size_t)at, build_readings(&requests[at]));
    }
    for (Py_ssize_t at = 0; at < count; at++) {
        for (size_t each = 0; each < requests[at].count; each++) PyMem_Free(requests[at].sequences[each].pairs);
        PyMem_Free(requests[at].sequences);
    }
    PyMem_Free(requests);
    return list;
}

static PyMethodDef methods[] = {
    {"record", record, METH_VARARGS, NULL},
    {"create", create, METH_VARARGS, NULL},
    {"probe", probe, METH_VARARGS, NULL},
    {"read", read_events, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_new, new_calls}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec gputrace_event_calls = {
    .name = "gputrace.native._extension.EventCalls",
    .basicsize = sizeof(EventCalls),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
