/* `ProtobufSpans`: a record as `Span` messages. The field numbers are those of opentelemetry-proto's trace.proto. */
#include "encoder.h"

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, LONGEST_VARINT = 10, PADDED_VARINT = 6 };
enum { SPANS = 2 };
enum { TRACE_ID = 1, SPAN_ID = 2, PARENT_ID = 4, START = 7, END = 8, ATTRIBUTES = 9, EVENTS = 11, LINKS = 13 };
enum { EVENT_TIME = 1, EVENT_NAME = 2 };
enum { ATTRIBUTE_VALUE = 2, ARRAY_VALUES = 1 };
enum { STRING_VALUE = 1, BOOL_VALUE = 2, INT_VALUE = 3, DOUBLE_VALUE = 4, ARRAY_VALUE = 5 };

#define TAG(field, wire_type) ((unsigned char)((field) << 3 | (wire_type)))

static size_t write_varint(unsigned char *bytes, uint64_t number, size_t fewest) {
    size_t size = 0;
    for (; number > 0x7F || size + 1 < fewest; number >>= 7) bytes[size++] = (unsigned char)(number | 0x80);
    bytes[size] = (unsigned char)number;
    return size + 1;
}

static void put_varint(Output *out, unsigned char tag, uint64_t number, size_t fewest) {
    unsigned char bytes[1 + LONGEST_VARINT] = {tag};
    put_bytes(out, bytes, 1 + write_varint(bytes + 1, number, fewest));
}

static void put_fixed64(Output *out, int field, uint64_t number) {
    unsigned char bytes[9] = {TAG(field, FIXED64)};
    for (int at = 0; at < 8; at++) bytes[1 + at] = (unsigned char)(number >> 8 * at);
    put_bytes(out, bytes, sizeof bytes);
}

static void put_time(Output *out, int field, int64_t time_ns) {
    out->failed |= time_ns < 0;
    put_fixed64(out, field, (uint64_t)time_ns);
}

static void put_string(Output *out, int field, PyObject *string) {
    Text text = text_of(out, string);
    put_varint(out, TAG(field, DELIMITED), text.size, 1);
    put_text(out, text);
}

static void put_id(Output *out, int field, Text digits) {
    unsigned char *place = (unsigned char *)extend_output(out, 2 + digits.size / 2);
    if (!place) return;
    place[0] = TAG(field, DELIMITED);
    place[1] = (unsigned char)(digits.size / 2);
    read_hex(place + 2, digits.data, digits.size / 2);
}

/* Begin a message, with one byte for its length, and return where its content starts. */
static size_t open_message(Output *out, int field) {
    put_bytes(out, (unsigned char[]){TAG(field, DELIMITED), 0}, 2);
    return out->size;
}

static void close_message(Output *out, size_t start) {
    unsigned char length[LONGEST_VARINT];
    size_t content = out->size - start, more = write_varint(length, content, 1) - 1;
    if (!extend_output(out, more)) return;
    if (more) memmove(out->data + start + more, out->data + start, content);
    for (size_t at = 0; at <= more; at++) out->data[start - 1 + at] = (char)length[at];
}

/* The reference pads an attribute's integer, which lets it use one pattern for all that are not huge or negative. */
static void put_scalar(Output *out, PyObject *value, bool is_padded) {
    if (PyUnicode_CheckExact(value)) {
        put_string(out, STRING_VALUE, value);
    } else if (PyBool_Check(value)) {
        put_varint(out, TAG(BOOL_VALUE, VARINT), value == Py_True, 1);
    } else if (PyFloat_CheckExact(value)) {
        union { double number; uint64_t bits; } both = {PyFloat_AsDouble(value)};
        put_fixed64(out, DOUBLE_VALUE, both.bits);
    } else {
        put_varint(out, TAG(INT_VALUE, VARINT), (uint64_t)integer_of(out, value), is_padded ? PADDED_VARINT : 1);
    }
}

static void put_value(Output *out, PyObject *value) {
    size_t whole = open_message(out, ATTRIBUTE_VALUE);
    if (PyTuple_CheckExact(value)) {
        size_t array = open_message(out, ARRAY_VALUE);
        for (Py_ssize_t at = 0; !out->failed && at < PyTuple_Size(value); at++) {
            size_t item = open_message(out, ARRAY_VALUES);
            put_scalar(out, PyTuple_GetItem(value, at), false);
            close_message(out, item);
        }
        close_message(out, array);
    } else {
        put_scalar(out, value, true);
    }
    close_message(out, whole);
}

static void put_own_field(Filling *filling, PyObject *key, PyObject *value) {
    size_t attribute = open_message(&filling->out, ATTRIBUTES);
    put_encoded(&filling->out, key);
    put_value(&filling->out, value);
    close_message(&filling->out, attribute);
}

static void put_attribute(Filling *filling, PyObject *key, PyObject *value) {
    size_t attribute = open_message(&filling->out, ATTRIBUTES);
    put_cached(filling, filling->encoder->keys, key);
    put_value(&filling->out, value);
    close_message(&filling->out, attribute);
}

static void put_mark(Filling *filling, PyObject *name, PyObject *time_ns) {
    Output *out = &filling->out;
    size_t event = open_message(out, EVENTS);
    put_time(out, EVENT_TIME, integer_of(out, time_ns));
    put_string(out, EVENT_NAME, name);
    close_message(out, event);
}

static void put_link(Filling *filling, Text trace_id, Text span_id, PyObject *relation) {
    Output *out = &filling->out;
    size_t link = open_message(out, LINKS);
    put_id(out, TRACE_ID, trace_id);
    put_id(out, SPAN_ID, span_id);
    put_cached(filling, filling->encoder->relations, relation);
    close_message(out, link);
}

static void put_times(Output *out, const Extent *extent) {
    put_time(out, START, extent->start_ns);
    put_time(out, END, extent->end_ns);
}

static void put_phase(Filling *filling, const Phase *phase) {
    Output *out = &filling->out;
    put_cached(filling, filling->phase_bodies, phase->name); /* which begins with the message's tag and length */
    put_id(out, TRACE_ID, DIGITS(filling->trace_id));
    put_id(out, PARENT_ID, DIGITS(filling->extent.id));
    put_id(out, SPAN_ID, DIGITS(phase->extent.id));
    put_times(out, &phase->extent);
}

void put_protobuf_spans(Filling *filling) {
    Output *out = &filling->out;
    size_t span = open_message(out, SPANS);
    put_id(out, TRACE_ID, DIGITS(filling->trace_id));
    put_id(out, SPAN_ID, DIGITS(filling->extent.id));
    if (filling->has_parent) put_id(out, PARENT_ID, DIGITS(filling->parent_id));
    put_encoded(out, filling->body);
    put_times(out, &filling->extent);
    put_own_fields(filling, put_own_field);
    put_attributes(filling, put_attribute, "");
    if (has_error(filling)) {
        put_with_error(filling);
    } else {
        put_marks(filling, put_mark, "");
        put_links(filling, put_link, "");
    }
    close_message(out, span);
    for (int at = 0; at < filling->phase_count; at++) put_phase(filling, &filling->phases[at]);
}
