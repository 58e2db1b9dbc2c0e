/* The twin of `make_records` in gputrace/pipeline/to_record.py. */
#include "records.h"

#include <structmember.h>

enum { SPAN, WEIGHT, TRACE_STATE, KEPT, CHOICE_SIZE };    /* the places in a `Choice` */
enum { TRACE_ID, SPAN_ID, FLAGS = 5, IDENTITY_SIZE };     /* and in an `Identity` */
enum { RANDOM_ID = 2, MOST_DEFAULTS = 32 };

/* The fields of a blank record, which lie side by side. Nearly all are None. */
typedef struct {
    Slot first;
    size_t count, other_count;
    PyObject *others[MOST_DEFAULTS];
} Blank;

typedef struct {
    PyObject *records, *notable, *resource;
    Blank blank;
    int64_t offset_ns, long_wait_ns, slow_ns;
} Work;

typedef struct {
    int64_t start, end, queue, prepare, exec, async; /* a phase that it did not have is ABSENT */
} Phases;

static int64_t or_else(int64_t first, int64_t second) { return first && first != ABSENT ? first : second; }

static int find_phases_of(Span *span, Phases *phases) {
    int64_t enqueued, dequeued, started, completed, ended;
    TRY(read_stamp(span->enqueued_ns, &enqueued));
    TRY(read_stamp(span->dequeued_ns, &dequeued));
    TRY(read_stamp(span->started_ns, &started));
    TRY(read_stamp(span->completed_ns, &completed));
    TRY(read_stamp(span->ended_ns, &ended));
    Phases found = {0, 0, ABSENT, ABSENT, ABSENT, ABSENT};
    if (started != ABSENT) {
        found.start = or_else(enqueued, or_else(dequeued, started));
        found.end = or_else(completed, started);
        found.exec = found.end - started;
        if (enqueued != ABSENT) found.queue = or_else(dequeued, started) - enqueued;
        if (dequeued != ABSENT) found.prepare = started - dequeued;
        if (ended != ABSENT) found.end += found.async = Py_MAX(0, ended - found.end);
    } else {
        found.end = or_else(ended, 0);
        found.start = Py_MIN(or_else(enqueued, or_else(dequeued, or_else(completed, found.end))), found.end);
        int64_t *only = enqueued != ABSENT ? &found.queue : dequeued != ABSENT ? &found.prepare
                      : completed != ABSENT ? &found.async : NULL;
        if (is_text(span->kind, names.request)) found.queue = or_else(dequeued, found.start) - found.start;
        else if (only && is_text(span->kind, names.task)) *only = found.end - found.start;
    }
    *phases = found;
    return 0;
}

static int add_times(PyObject *record, const Phases *phases, int64_t offset_ns) {
    TRY(put_number(FIELD(record, start_ns), phases->start + offset_ns));
    TRY(put_number(FIELD(record, end_ns), phases->end + offset_ns));
    TRY(put_number(FIELD(record, queue_ns), phases->queue));
    TRY(put_number(FIELD(record, prepare_ns), phases->prepare));
    TRY(put_number(FIELD(record, exec_ns), phases->exec));
    return put_number(FIELD(record, async_ns), phases->async);
}

static int add_ids(PyObject *record, Span *span) {
    TRY(give(FIELD(record, span_id), hex_of_words(&span->span_id, 1)));
    if (span->parent == Py_None)
        return give(FIELD(record, trace_id), hex_of_words((uint64_t[]){span->trace_high, span->trace_low}, 2));
    OWNED PyObject *parent = Py_NewRef(span->parent);
    int64_t flags;
    TRY(expect_tuple(parent, IDENTITY_SIZE));
    TRY(read_integer(PyTuple_GetItem(parent, FLAGS), &flags));
    if (flags & RANDOM_ID) assign(FIELD(record, random_trace_id), Py_True);
    TRY(give(FIELD(record, trace_id), hex_of_id(PyTuple_GetItem(parent, TRACE_ID), 2)));
    return give(FIELD(record, parent_span_id), hex_of_id(PyTuple_GetItem(parent, SPAN_ID), 1));
}

static int add_executor(PyObject *record, Span *span, PyObject *site) {
    OWNED PyObject *name = Py_NewRef(span->executor);
    if (name == Py_None) return give(FIELD(record, executor), Py_NewRef(GET(site, Site, executor)));
    if (PyUnicode_AsUTF8AndSize(name, NULL)) return give(FIELD(record, executor), Py_NewRef(name));
    TRY(ignore_raised(PyExc_UnicodeError));
    return give(FIELD(record, executor), CALL(bound.valid_name, name));
}

static int add_labels(PyObject *record, Span *span) {
    OWNED PyObject *site = Py_NewRef(span->site), *worker = Py_NewRef(span->worker);
    EXPECT(site, Site);
    assign(FIELD(record, kind), span->kind);
    assign(FIELD(record, holds_executor), span->holds_executor);
    assign(FIELD(record, model), GET(site, Site, model));
    assign(FIELD(record, action), GET(site, Site, action));
    assign(FIELD(record, model_version), GET(site, Site, model_version));
    assign(FIELD(record, function), GET(site, Site, function));
    assign(FIELD(record, pool), GET(site, Site, pool));
    if (worker != Py_None) {
        EXPECT(worker, Worker);
        assign(FIELD(record, thread_id), GET(worker, Worker, thread_id));
        if (GET(site, Site, pool) == Py_None && GET(site, Site, executor) == Py_None)
            assign(FIELD(record, pool), GET(worker, Worker, pool));
    }
    return add_executor(record, span, site);
}

static int read_blank(Blank *blank) {
    if (OBJECT(Py_TYPE(bound.blank_record)) != bound.Record) return wrong_type("a blank record"), -1;
    PyMemberDef *fields = PyType_GetSlot((PyTypeObject *)bound.Record, Py_tp_members);
    *blank = (Blank){.first = fields->offset};
    for (PyMemberDef *field = fields; field->name; field++) {
        PyObject *value = *slot_place(bound.blank_record, field->offset);
        bool is_next = field->offset == blank->first + (Slot)(blank->count++ * sizeof value);
        if (!is_next || !value || blank->other_count == MOST_DEFAULTS) return wrong_type("a plainer record"), -1;
        if (value != Py_None) blank->others[blank->other_count++] = value;
    }
    return 0;
}

/* A copy of the blank record. It is in no cycle, so the collector need not visit it. */
static PyObject *new_record(const Blank *blank) {
    PyObject *record = PyType_GenericAlloc((PyTypeObject *)bound.Record, 0);
    if (!record) return NULL;
    PyObject_GC_UnTrack(record);
    PyObject **fields = slot_place(record, blank->first);
    memcpy(fields, slot_place(bound.blank_record, blank->first), blank->count * sizeof *fields);
    for (size_t at = 0, count = blank->other_count; at < count; at++) Py_INCREF(blank->others[at]);
    for (size_t left = blank->count - blank->other_count; left; left--) Py_INCREF(Py_None);
    return record;
}

static int add_record(const Work *work, PyObject *choice) {
    TRY(expect_tuple(choice, CHOICE_SIZE));
    Span *span = as_span(PyTuple_GetItem(choice, SPAN));
    OWNED PyObject *record = span ? new_record(&work->blank) : NULL;
    if (!record) return -1;
    Phases phases;
    int64_t gpu_wait_ns = 0;
    TRY(find_phases_of(span, &phases));
    TRY(add_times(record, &phases, work->offset_ns));
    TRY(add_ids(record, span));
    TRY(add_labels(record, span));
    assign(FIELD(record, resource), work->resource);
    assign(FIELD(record, weight), PyTuple_GetItem(choice, WEIGHT));
    assign(FIELD(record, trace_state), PyTuple_GetItem(choice, TRACE_STATE));
    assign(FIELD(record, kept), PyTuple_GetItem(choice, KEPT));
    if (span->attributes != Py_None) assign(FIELD(record, attributes), span->attributes);
    if (span->detailed) TRY(add_details_to(record, span, work->offset_ns, &gpu_wait_ns));
    TRY(PyList_Append(work->records, record));

    bool has_waited = or_else(phases.queue, 0) + gpu_wait_ns >= work->long_wait_ns;
    bool has_causes = span->detailed && span->times_ns != Py_None;
    if (!has_waited && phases.end - phases.start < work->slow_ns && !has_causes) return 0;
    OWNED PyObject *pair = PyTuple_Pack(2, span, record);
    return pair ? PyList_Append(work->notable, pair) : -1;
}

static int add_records(Work *work, PyObject *const *args) {
    OWNED PyObject *choices = copy_as_list(args[0]);
    if (!choices) return -1;
    TRY(read_blank(&work->blank));
    work->resource = args[1];
    TRY(read_integer(args[2], &work->offset_ns));
    TRY(read_integer(args[3], &work->long_wait_ns));
    TRY(read_integer(args[4], &work->slow_ns));
    work->offset_ns = clamped(work->offset_ns, 2 * LONGEST_NS);
    for (Py_ssize_t at = 0, count = PyList_Size(choices); at < count; at++)
        TRY(add_record(work, PyList_GetItem(choices, at)));
    return 0;
}

TWIN(make_records) {
    if (!takes(count, 5, 5)) return NULL;
    OWNED PyObject *records = PyList_New(0), *notable = records ? PyList_New(0) : NULL;
    if (!notable || add_records(&(Work){.records = records, .notable = notable}, args) < 0) return NULL;
    return PyTuple_Pack(2, records, notable);
}

PyMethodDef gputrace_record_twins[] = {ROW("make_records", make_records), LAST_ROW};
