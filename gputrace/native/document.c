/* `Documents`: a record as lines of JSON, one for its span and one for each of its phases. */
#include "encoder.h"

#include <time.h>

enum { SECOND_NS = 1000000000 };

/* A value as it stands in a text of `labels`, which is as in JSON but for the quotes. */
static void put_bare(Output *out, PyObject *value) {
    if (PyUnicode_CheckExact(value)) put_escaped(out, value);
    else if (PyBool_Check(value)) value == Py_True ? PUT(out, "true") : PUT(out, "false");
    else if (PyFloat_CheckExact(value)) put_float(out, value);
    else put_decimal(out, integer_of(out, value));
}

static void put_scalar(Output *out, PyObject *value) {
    if (PyUnicode_CheckExact(value)) PUT(out, "\"");
    put_bare(out, value);
    if (PyUnicode_CheckExact(value)) PUT(out, "\"");
}

static void put_own_field(Filling *filling, PyObject *key, PyObject *value) {
    put_encoded(&filling->out, key);
    put_scalar(&filling->out, value);
}

static void put_attribute(Filling *filling, PyObject *key, PyObject *value) {
    Output *out = &filling->out;
    put_cached(filling, filling->encoder->keys, key);
    PUT(out, "\":");
    if (!PyTuple_CheckExact(value)) {
        put_scalar(out, value);
        return;
    }
    PUT(out, "[");
    for (Py_ssize_t at = 0; !out->failed && at < PyTuple_Size(value); at++) {
        if (at) PUT(out, ",");
        put_scalar(out, PyTuple_GetItem(value, at));
    }
    PUT(out, "]");
}

/* One text for each item of the value. An empty tuple has none, so the comma depends on what was written last. */
static void put_labels(Filling *filling, PyObject *key, PyObject *value) {
    Output *out = &filling->out;
    bool is_tuple = PyTuple_CheckExact(value);
    for (Py_ssize_t at = 0; !out->failed && at < (is_tuple ? PyTuple_Size(value) : 1); at++) {
        if (out->data[out->size - 1] != '[') PUT(out, ",");
        put_cached(filling, filling->encoder->keys, key);
        PUT(out, "=");
        put_bare(out, is_tuple ? PyTuple_GetItem(value, at) : value);
        PUT(out, "\"");
    }
}

static void put_mark(Filling *filling, PyObject *name, PyObject *time_ns) {
    Output *out = &filling->out;
    PUT(out, "{\"name\":\"");
    put_escaped(out, name);
    PUT(out, "\",\"offset_ns\":");
    put_decimal(out, difference_of(out, integer_of(out, time_ns), filling->extent.start_ns));
    PUT(out, "}");
}

static void put_ids(Output *out, Text trace_id, Text span_id) {
    PUT(out, "\"trace_id\":\"");
    put_text(out, trace_id);
    PUT(out, "\",\"span_id\":\"");
    put_text(out, span_id);
    PUT(out, "\"");
}

static void put_link(Filling *filling, Text trace_id, Text span_id, PyObject *relation) {
    PUT(&filling->out, "{");
    put_ids(&filling->out, trace_id, span_id);
    put_cached(filling, filling->encoder->relations, relation);
}

static void put_other_members(Filling *filling) {
    Output *out = &filling->out;
    if (has_items(filling, FIELD(filling, attributes))) {
        PUT(out, ",\"attributes\":{");
        put_attributes(filling, put_attribute, ",");
        PUT(out, "},\"labels\":[");
        put_attributes(filling, put_labels, "");
        PUT(out, "]");
    }
    if (has_items(filling, FIELD(filling, marks))) {
        PUT(out, ",\"marks\":[");
        put_marks(filling, put_mark, ",");
        PUT(out, "]");
    }
    if (has_items(filling, FIELD(filling, links))) {
        PUT(out, ",\"links\":[");
        put_links(filling, put_link, ",");
        PUT(out, "]");
    }
}

static void put_timestamp(Filling *filling, int64_t time_ns) {
    Output *out = &filling->out;
    time_t second = time_ns / SECOND_NS;
    struct tm parts;
    if (!filling->date[0] || second != filling->second) {
        filling->second = second;
        if (!gmtime_r(&second, &parts) || !strftime(filling->date, sizeof filling->date, "%FT%T", &parts))
            out->failed = true;
    }
    out->failed |= time_ns < 0;
    put_bytes(out, filling->date, sizeof filling->date - 1);
    size_t point = out->size;
    put_decimal(out, SECOND_NS + time_ns % SECOND_NS); /* for the zeros; its first digit makes way for the point */
    if (!out->failed) out->data[point] = '.';
}

static void put_resource(Filling *filling) {
    if (filling->out.failed) return;
    if (FIELD(filling, resource) != filling->resource) {
        Py_CLEAR(filling->resource);
        Py_CLEAR(filling->encoded_resource);
        PyObject *resource = filling->resource = Py_NewRef(FIELD(filling, resource));
        filling->encoded_resource = PyObject_CallFunctionObjArgs(filling->encoder->resource_of, resource, NULL);
    }
    put_result(&filling->out, Py_XNewRef(filling->encoded_resource));
}

static void open_document(Filling *filling, const Extent *extent, bool for_bulk) {
    Output *out = &filling->out;
    if (for_bulk) {
        PUT(out, "{\"create\":{\"_id\":\"");
        put_text(out, DIGITS(filling->trace_id));
        PUT(out, "-");
        put_text(out, DIGITS(extent->id));
        PUT(out, "\"}}\n");
    }
    PUT(out, "{\"@timestamp\":\"");
    put_timestamp(filling, extent->start_ns);
    PUT(out, "Z\",");
    put_ids(out, DIGITS(filling->trace_id), DIGITS(extent->id));
}

/* From the end of the object `gputrace` to the parent's id, if there is one. */
static void put_middle(Filling *filling, const Extent *extent, const char *parent_id) {
    Output *out = &filling->out;
    PUT(out, ",\"total_ns\":");
    put_decimal(out, difference_of(out, extent->end_ns, extent->start_ns));
    PUT(out, "}");
    put_resource(filling);
    if (!parent_id) return;
    PUT(out, ",\"parent_span_id\":\"");
    put_bytes(out, parent_id, 2 * SPAN_ID_BYTES);
    PUT(out, "\"");
}

static void close_document(Filling *filling, const Extent *extent) {
    Output *out = &filling->out;
    PUT(out, ",\"trace\":{\"id\":\"");
    put_text(out, DIGITS(filling->trace_id));
    PUT(out, "\"},\"span\":{\"id\":\"");
    put_text(out, DIGITS(extent->id));
    PUT(out, "\"}}\n");
}

static void put_lines(Filling *filling, bool for_bulk) {
    open_document(filling, &filling->extent, for_bulk);
    put_encoded(&filling->out, filling->body);
    put_own_fields(filling, put_own_field);
    put_middle(filling, &filling->extent, filling->has_parent ? filling->parent_id : NULL);
    has_error(filling) ? put_with_error(filling) : put_other_members(filling);
    close_document(filling, &filling->extent);
    for (const Phase *phase = filling->phases; phase < filling->phases + filling->phase_count; phase++) {
        open_document(filling, &phase->extent, for_bulk);
        put_cached(filling, filling->phase_bodies, phase->name);
        put_middle(filling, &phase->extent, filling->extent.id);
        close_document(filling, &phase->extent);
    }
}

void put_documents(Filling *filling) { put_lines(filling, false); }

void put_bulk_documents(Filling *filling) { put_lines(filling, true); }
