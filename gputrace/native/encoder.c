/* The type `SpanEncoder`: it reads its tables once, finds each record's template, and has a format fill that. */
#include "encoder.h"

enum { REMEMBERED = 16 };

/* A template that this call has used. Labels are compared by identity, as nearly all are shared objects. */
typedef struct {
    PyObject *key, *template; /* owned; the key keeps the labels alive */
    PyObject *labels[MOST_LABELS];
} Remembered;

static const struct {
    const char *name;
    void (*put_spans)(Filling *);
    PyObject *(*item_of)(const char *, Py_ssize_t);
} FORMATS[] = {
    {"protobuf", put_protobuf_spans, PyBytes_FromStringAndSize},
    {"json", put_json_spans, PyUnicode_FromStringAndSize},
    {"documents", put_documents, PyUnicode_FromStringAndSize},
    {"bulk", put_bulk_documents, PyUnicode_FromStringAndSize},
};

static bool look_up(const Encoder *encoder, PyObject *record, Remembered *entry) {
    Py_CLEAR(entry->key);
    Py_CLEAR(entry->template);
    if (!(entry->key = PyTuple_New(encoder->label_count))) return false;
    for (Py_ssize_t at = 0; at < encoder->label_count; at++) {
        entry->labels[at] = Py_NewRef(slot_value(record, encoder->labels[at]));
        PyTuple_SetItem(entry->key, at, entry->labels[at]);
    }
    entry->template = PyObject_GetItem(encoder->templates, entry->key);
    return entry->template && PyTuple_CheckExact(entry->template) && PyTuple_Size(entry->template) == 2;
}

static bool find_template(Filling *filling, Remembered *remembered) {
    const Encoder *encoder = filling->encoder;
    PyObject *labels[MOST_LABELS];
    uint64_t sum = 0;
    for (Py_ssize_t at = 0; at < encoder->label_count; at++)
        sum += (uintptr_t)(labels[at] = slot_value(filling->record, encoder->labels[at]));
    Remembered *entry = &remembered[(sum * 0x9E3779B97F4A7C15u >> 32) % REMEMBERED];
    bool is_known = entry->template && !memcmp(labels, entry->labels, (size_t)encoder->label_count * sizeof *labels);
    if (!is_known && !look_up(encoder, filling->record, entry)) return false;
    filling->body = PyTuple_GetItem(entry->template, 0);
    filling->phase_bodies = PyTuple_GetItem(entry->template, 1);
    return true;
}

static void copy_id(Output *out, char *digits, PyObject *id, size_t bytes) {
    Text text = id_of(out, id, bytes);
    if (!out->failed) memcpy(digits, text.data, 2 * bytes);
}

/* The item for the current record, or NULL, with or without an exception. */
static PyObject *encode_record(Filling *filling, Remembered *remembered, bool with_phases) {
    Output *out = &filling->out;
    if (!Py_IS_TYPE(filling->record, filling->encoder->record_type) || !find_template(filling, remembered)) return NULL;
    copy_id(out, filling->trace_id, FIELD(filling, trace_id), TRACE_ID_BYTES);
    copy_id(out, filling->extent.id, FIELD(filling, span_id), SPAN_ID_BYTES);
    filling->has_parent = FIELD(filling, parent_span_id) != Py_None;
    if (filling->has_parent) copy_id(out, filling->parent_id, FIELD(filling, parent_span_id), SPAN_ID_BYTES);
    filling->extent.start_ns = integer_of(out, FIELD(filling, start_ns));
    filling->extent.end_ns = integer_of(out, FIELD(filling, end_ns));
    filling->phase_count = 0;
    if (with_phases) find_phases(filling);
    out->size = 0;
    filling->encoder->put_spans(filling);
    return out->failed ? NULL : filling->encoder->item_of(out->data, (Py_ssize_t)out->size);
}

/* All that a call changes is on its own stack, so a finaliser or another thread may call meanwhile. */
static PyObject *encode(PyObject *self, PyObject *args) {
    PyObject *given;
    int with_phases;
    if (!PyArg_ParseTuple(args, "Op", &given, &with_phases)) return NULL;
    Filling filling = {.encoder = (Encoder *)self};
    Remembered remembered[REMEMBERED] = {0};
    PyObject *records = copy_as_list(given), *items = records ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0, count = items ? PyList_Size(records) : 0; items && at < count; at++) {
        filling.record = PyList_GetItem(records, at);
        PyObject *item = encode_record(&filling, remembered, with_phases);
        if (!item || PyList_Append(items, item) < 0) Py_CLEAR(items);
        Py_XDECREF(item);
    }
    for (int at = 0; at < REMEMBERED; at++) {
        Py_XDECREF(remembered[at].key);
        Py_XDECREF(remembered[at].template);
    }
    Py_XDECREF(filling.resource);
    Py_XDECREF(filling.encoded_resource);
    Py_XDECREF(records);
    PyMem_Free(filling.out.data);
    return items || PyErr_Occurred() ? items : Py_NewRef(Py_None);
}

static bool read_tables(Encoder *encoder, PyObject *labels, PyObject *own, PyObject *phases) {
    PyTypeObject *type = encoder->record_type;
    const char *name;
    encoder->label_count = PyTuple_Size(labels);
    encoder->own_count = PyTuple_Size(own);
    if (encoder->label_count > MOST_LABELS || encoder->own_count > MOST_OWN_FIELDS || PyTuple_Size(phases) != PHASES) {
        PyErr_SetString(PyExc_ValueError, "a table is longer or shorter than encoder.h allows");
        return false;
    }
#define FIND(field) if ((encoder->field = slot_named(type, #field)) < 0) return false;
    PLACED_FIELDS(FIND)
#undef FIND
    for (Py_ssize_t at = 0; at < encoder->label_count; at++) {
        if (!PyArg_Parse(PyTuple_GetItem(labels, at), "s", &name)) return false;
        if ((encoder->labels[at] = slot_named(type, name)) < 0) return false;
    }
    for (Py_ssize_t at = 0; at < encoder->own_count; at++) {
        OwnField *field = &encoder->own[at];
        if (!PyArg_ParseTuple(PyTuple_GetItem(own, at), "sOO", &name, &field->type, &field->key)) return false;
        if ((field->slot = slot_named(type, name)) < 0) return false;
    }
    for (int at = 0; at < PHASES; at++) {
        PhaseKind *kind = &encoder->phases[at];
        unsigned long long mask;
        if (!PyArg_ParseTuple(PyTuple_GetItem(phases, at), "OsK", &kind->name, &name, &mask)) return false;
        if ((kind->length = slot_named(type, name)) < 0) return false;
        kind->mask = mask;
    }
    return true;
}

static bool choose_format(Encoder *encoder, const char *name) {
    for (size_t at = 0; at < Py_ARRAY_LENGTH(FORMATS); at++) {
        if (strcmp(FORMATS[at].name, name)) continue;
        encoder->put_spans = FORMATS[at].put_spans;
        encoder->item_of = FORMATS[at].item_of;
        return true;
    }
    PyErr_Format(PyExc_ValueError, "there is no format called %s", name);
    return false;
}

static PyObject *new_encoder(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *format;
    PyObject *labels, *own, *phases;
    Encoder *encoder = (Encoder *)PyType_GenericAlloc(type, 0);
    if (!encoder) return NULL;
    encoder->arguments = Py_NewRef(args);
    if (PyArg_ParseTuple(args, "sO!O!O!O!OOOOO", &format, &PyType_Type, &encoder->record_type, &PyTuple_Type, &labels,
                         &PyTuple_Type, &own, &PyTuple_Type, &phases, &encoder->templates, &encoder->keys,
                         &encoder->relations, &encoder->with_error, &encoder->resource_of) &&
        choose_format(encoder, format) && read_tables(encoder, labels, own, phases))
        return (PyObject *)encoder;
    Py_DECREF(encoder);
    return NULL;
}

/* As with a tuple, there is nothing to clear: a cycle through it also passes through a cache or a function. */
static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Encoder *)self)->arguments);
    return 0;
}

static void release(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Encoder *)self)->arguments);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {{"encode", encode, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, new_encoder}, {Py_tp_methods, methods}, {Py_tp_traverse, traverse}, {Py_tp_dealloc, release}, {0, NULL},
};

PyType_Spec gputrace_span_encoder = {
    .name = "gputrace.native._extension.SpanEncoder",
    .basicsize = sizeof(Encoder),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = slots,
};
