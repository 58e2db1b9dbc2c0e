/* `JsonSpans`: a record as the spans of OTLP/JSON, with commas between them. */
#include "encoder.h"

static void put_scalar(Output *out, PyObject *value) {
    if (PyUnicode_CheckExact(value)) {
        PUT(out, "{\"stringValue\":\"");
        put_escaped(out, value);
        PUT(out, "\"}");
    } else if (PyBool_Check(value)) {
        value == Py_True ? PUT(out, "{\"boolValue\":true}") : PUT(out, "{\"boolValue\":false}");
    } else if (PyFloat_CheckExact(value)) {
        PUT(out, "{\"doubleValue\":");
        put_float(out, value);
        PUT(out, "}");
    } else {
        PUT(out, "{\"intValue\":\"");
        put_decimal(out, integer_of(out, value));
        PUT(out, "\"}");
    }
}

/* What follows an attribute's key, up to its closing brace. */
static void put_value(Output *out, PyObject *value) {
    if (PyTuple_CheckExact(value)) {
        PUT(out, "{\"arrayValue\":{\"values\":[");
        for (Py_ssize_t at = 0; !out->failed && at < PyTuple_Size(value); at++) {
            if (at) PUT(out, ",");
            put_scalar(out, PyTuple_GetItem(value, at));
        }
        PUT(out, "]}}");
    } else {
        put_scalar(out, value);
    }
    PUT(out, "}");
}

static void put_own_field(Filling *filling, PyObject *key, PyObject *value) {
    put_encoded(&filling->out, key);
    put_value(&filling->out, value);
}

static void put_attribute(Filling *filling, PyObject *key, PyObject *value) {
    put_cached(filling, filling->encoder->keys, key);
    put_value(&filling->out, value);
}

static void put_mark(Filling *filling, PyObject *name, PyObject *time_ns) {
    Output *out = &filling->out;
    PUT(out, "{\"timeUnixNano\":\"");
    put_decimal(out, integer_of(out, time_ns));
    PUT(out, "\",\"name\":\"");
    put_escaped(out, name);
    PUT(out, "\",\"attributes\":[]}");
}

static void put_ids(Output *out, Text trace_id, Text span_id) {
    PUT(out, "{\"traceId\":\"");
    put_text(out, trace_id);
    PUT(out, "\",\"spanId\":\"");
    put_text(out, span_id);
    PUT(out, "\"");
}

static void put_link(Filling *filling, Text trace_id, Text span_id, PyObject *relation) {
    put_ids(&filling->out, trace_id, span_id);
    put_cached(filling, filling->encoder->relations, relation);
}

static void put_parent(Output *out, Text id) {
    PUT(out, ",\"parentSpanId\":\"");
    put_text(out, id);
    PUT(out, "\"");
}

static void put_times(Output *out, const Extent *extent) {
    PUT(out, ",\"startTimeUnixNano\":\"");
    put_decimal(out, extent->start_ns);
    PUT(out, "\",\"endTimeUnixNano\":\"");
    put_decimal(out, extent->end_ns);
    PUT(out, "\",");
}

static void put_marks_and_links(Filling *filling) {
    if (has_items(filling, FIELD(filling, marks))) {
        PUT(&filling->out, ",\"events\":[");
        put_marks(filling, put_mark, ",");
        PUT(&filling->out, "]");
    }
    if (has_items(filling, FIELD(filling, links))) {
        PUT(&filling->out, ",\"links\":[");
        put_links(filling, put_link, ",");
        PUT(&filling->out, "]");
    }
}

static void put_phase(Filling *filling, const Phase *phase) {
    Output *out = &filling->out;
    PUT(out, ",");
    put_ids(out, DIGITS(filling->trace_id), DIGITS(phase->extent.id));
    put_parent(out, DIGITS(filling->extent.id));
    put_times(out, &phase->extent);
    put_cached(filling, filling->phase_bodies, phase->name);
    PUT(out, "]}");
}

void put_json_spans(Filling *filling) {
    Output *out = &filling->out;
    put_ids(out, DIGITS(filling->trace_id), DIGITS(filling->extent.id));
    put_times(out, &filling->extent);
    put_encoded(out, filling->body);
    put_own_fields(filling, put_own_field);
    put_attributes(filling, put_attribute, "");
    PUT(out, "]");
    if (filling->has_parent) put_parent(out, DIGITS(filling->parent_id));
    has_error(filling) ? put_with_error(filling) : put_marks_and_links(filling);
    PUT(out, "}");
    for (int at = 0; at < filling->phase_count; at++) put_phase(filling, &filling->phases[at]);
}
