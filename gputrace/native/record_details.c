/* What `_add_details` in gputrace/pipeline/to_record.py does, and ids as text. */
#include "output.h"
#include "records.h"

enum { ERROR_TYPE, MESSAGE, STACK, FAILURE_SIZE };                                   /* the places in a `Failure` */
enum { START, GPU = 2, SHARE, OVERLAPPED, DEVICE, DEVICE_UUID, STREAM, TIMES_SIZE }; /* and in `Times` */

PyObject *hex_of_words(const uint64_t *words, int count) {
    unsigned char bytes[16];
    char digits[32];
    for (int at = 0; at < 8 * count; at++) bytes[at] = (unsigned char)(words[at / 8] >> (56 - 8 * (at % 8)));
    write_hex(digits, bytes, 8 * (size_t)count);
    return PyUnicode_DecodeASCII(digits, 16 * count, NULL);
}

PyObject *hex_of_id(PyObject *id, int words) {
    if (!PyLong_Check(id)) return wrong_type("an int");
    uint64_t both[2] = {0, PyLong_AsUnsignedLongLongMask(id)};
    if (words == 1) return hex_of_words(&both[1], 1);
    OWNED PyObject *width = PyLong_FromLong(64), *high = width ? PyNumber_Rshift(id, width) : NULL;
    if (!high) return NULL;
    both[0] = PyLong_AsUnsignedLongLongMask(high);
    return PyErr_Occurred() ? NULL : hex_of_words(both, 2);
}

/* `field = value or None`, of a field that is None so far. */
static int put_if_true(PyObject **field, PyObject *value) {
    int is_true = PyObject_IsTrue(value);
    if (is_true > 0) assign(field, value);
    return is_true;
}

static int add_failure(PyObject *record, Span *span) {
    OWNED PyObject *failure = Py_NewRef(span->failure);
    TRY(expect_tuple(failure, FAILURE_SIZE));
    assign(FIELD(record, error_type), PyTuple_GetItem(failure, ERROR_TYPE));
    TRY(put_if_true(FIELD(record, error_message), PyTuple_GetItem(failure, MESSAGE)));
    return put_if_true(FIELD(record, error_stack), PyTuple_GetItem(failure, STACK));
}

static PyObject *mark_of(PyObject *raw, int64_t offset_ns) {
    int64_t at_ns;
    if (expect_tuple(raw, 2) < 0 || read_integer(PyTuple_GetItem(raw, 1), &at_ns) < 0) return NULL;
    long long time_ns = clamped(at_ns, LONGEST_NS) + offset_ns;
    return new_named_tuple(bound.Mark, Py_BuildValue("OL", PyTuple_GetItem(raw, 0), time_ns));
}

static PyObject *link_of(PyObject *raw, int64_t offset_ns UNUSED) {
    if (expect_tuple(raw, 3) < 0) return NULL;
    OWNED PyObject *trace_id = hex_of_id(PyTuple_GetItem(raw, 0), 2);
    OWNED PyObject *span_id = trace_id ? hex_of_id(PyTuple_GetItem(raw, 1), 1) : NULL;
    return span_id ? new_named_tuple(bound.Link, PyTuple_Pack(3, trace_id, span_id, PyTuple_GetItem(raw, 2))) : NULL;
}

/* `tuple(map(convert, given))`. It works on a copy, as the program may still be adding to the list. */
static PyObject *converted(PyObject *given, PyObject *(*convert)(PyObject *, int64_t), int64_t offset_ns) {
    OWNED PyObject *held = Py_NewRef(given), *raws = copy_as_list(held);
    for (Py_ssize_t at = 0; raws && at < PyList_Size(raws); at++) {
        OWNED PyObject *raw = Py_NewRef(PyList_GetItem(raws, at));
        PyObject *item = convert(raw, offset_ns);
        if (!item || PyList_SetItem(raws, at, item) < 0) return NULL;
    }
    return raws ? PyList_AsTuple(raws) : NULL;
}

static int add_device(PyObject *record, Span *span, int64_t *gpu_wait_ns) {
    OWNED PyObject *times = Py_NewRef(span->device);
    int64_t started_ns, start_ns;
    TRY(read_stamp(span->started_ns, &started_ns));
    if (started_ns == ABSENT) return 0;
    TRY(expect_tuple(times, TIMES_SIZE));
    TRY(read_integer(PyTuple_GetItem(times, START), &start_ns));
    *gpu_wait_ns = Py_MAX(0, clamped(start_ns, LONGEST_NS) - started_ns);
    TRY(put_number(FIELD(record, gpu_wait_ns), *gpu_wait_ns));
    assign(FIELD(record, gpu_ns), PyTuple_GetItem(times, GPU));
    assign(FIELD(record, device), PyTuple_GetItem(times, DEVICE));
    assign(FIELD(record, device_uuid), PyTuple_GetItem(times, DEVICE_UUID));
    assign(FIELD(record, stream), PyTuple_GetItem(times, STREAM));
    if (is_text(span->kind, names.task)) assign(FIELD(record, gpu_share_ns), PyTuple_GetItem(times, SHARE));
    return put_if_true(FIELD(record, gpu_overlapped), PyTuple_GetItem(times, OVERLAPPED));
}

int add_details_to(PyObject *record, Span *span, int64_t offset_ns, int64_t *gpu_wait_ns) {
#define COPY(name) assign(FIELD(record, name), span->name);
    COPY(result) COPY(action_id) COPY(size) COPY(batch_size) COPY(queue_inferred) COPY(joined) COPY(step_number)
    if (span->failure != Py_None) TRY(add_failure(record, span));
    if (!is_unset(span->marks)) TRY(give(FIELD(record, marks), converted(span->marks, mark_of, offset_ns)));
    if (!is_unset(span->links)) TRY(give(FIELD(record, links), converted(span->links, link_of, offset_ns)));
    if (span->device != Py_None) TRY(add_device(record, span, gpu_wait_ns));
    if (span->generation == Py_None && span->prefill == Py_None) return 0;
    OWNED PyObject *offset = PyLong_FromLongLong(offset_ns);
    return offset ? done(CALL(bound.add_generation, record, span, offset)) : -1;
}
