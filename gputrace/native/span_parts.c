/* The parts of a span that every format has: own fields, the user's attributes, marks, links and phases. */
#include "encoder.h"

static bool is_text(PyObject *value, const char *text) {
    return PyUnicode_Check(value) && !PyUnicode_CompareWithASCIIString(value, text);
}

static void separate(Filling *filling, Py_ssize_t items_before, const char *separator) {
    if (items_before) put_bytes(&filling->out, separator, strlen(separator));
}

bool has_items(Filling *filling, PyObject *dict_or_tuple) {
    if (PyDict_CheckExact(dict_or_tuple)) return PyDict_Size(dict_or_tuple);
    if (PyTuple_CheckExact(dict_or_tuple)) return PyTuple_Size(dict_or_tuple);
    filling->out.failed = true;
    return false;
}

bool has_error(Filling *filling) {
    return FIELD(filling, error_type) != Py_None || FIELD(filling, error_message) != Py_None ||
           FIELD(filling, error_stack) != Py_None || is_text(FIELD(filling, result), "failed");
}

void put_cached(Filling *filling, PyObject *cache, PyObject *key) {
    if (filling->out.failed) return;
    Py_INCREF(key);
    put_result(&filling->out, PyObject_GetItem(cache, key));
    Py_DECREF(key);
}

void put_with_error(Filling *filling) {
    if (filling->out.failed) return;
    put_result(&filling->out, PyObject_CallFunctionObjArgs(filling->encoder->with_error, filling->record, NULL));
}

void put_own_fields(Filling *filling, PutPair *put_key_and_value) {
    const OwnField *field = filling->encoder->own, *end = field + filling->encoder->own_count;
    for (PyObject *record = filling->record; field < end; field++) {
        PyObject *value = slot_value(record, field->slot);
        if (value == Py_None) continue;
        if ((PyObject *)Py_TYPE(value) == field->type) put_key_and_value(filling, field->key, value);
        else filling->out.failed = true;
    }
}

void put_attributes(Filling *filling, PutPair *put_key_and_value, const char *separator) {
    PyObject *attributes = Py_NewRef(FIELD(filling, attributes)), *key, *value;
    Py_ssize_t position = 0;
    filling->out.failed |= !PyDict_CheckExact(attributes);
    for (Py_ssize_t at = 0; !filling->out.failed && PyDict_Next(attributes, &position, &key, &value); at++) {
        separate(filling, at, separator);
        filling->out.failed |= !PyUnicode_CheckExact(key);
        Py_INCREF(key);
        Py_INCREF(value);
        put_key_and_value(filling, key, value);
        Py_DECREF(key);
        Py_DECREF(value);
    }
    Py_DECREF(attributes);
}

/* The named tuple at that position, if it has this many fields. It is NULL at the end, and after a failure. */
static PyObject *row_at(Filling *filling, PyObject *rows, Py_ssize_t at, Py_ssize_t fields) {
    filling->out.failed |= !PyTuple_CheckExact(rows);
    if (filling->out.failed || at >= PyTuple_Size(rows)) return NULL;
    PyObject *row = PyTuple_GetItem(rows, at);
    filling->out.failed = !PyTuple_Check(row) || PyTuple_Size(row) != fields;
    return filling->out.failed ? NULL : row;
}

void put_marks(Filling *filling, PutPair *put_name_and_time, const char *separator) {
    PyObject *marks = Py_NewRef(FIELD(filling, marks)), *mark;
    for (Py_ssize_t at = 0; (mark = row_at(filling, marks, at, 2)); at++) {
        separate(filling, at, separator);
        put_name_and_time(filling, PyTuple_GetItem(mark, 0), PyTuple_GetItem(mark, 1));
    }
    Py_DECREF(marks);
}

void put_links(Filling *filling, PutLink *put, const char *separator) {
    PyObject *links = Py_NewRef(FIELD(filling, links)), *link;
    for (Py_ssize_t at = 0; (link = row_at(filling, links, at, 3)); at++) {
        Text trace_id = id_of(&filling->out, PyTuple_GetItem(link, 0), TRACE_ID_BYTES);
        Text span_id = id_of(&filling->out, PyTuple_GetItem(link, 1), SPAN_ID_BYTES);
        separate(filling, at, separator);
        put(filling, trace_id, span_id, PyTuple_GetItem(link, 2));
    }
    Py_DECREF(links);
}

/* The id is the task's with the mask applied to its bytes, lowest first. It is never all zeros. */
static void add_phase(Filling *filling, const PhaseKind *kind, int64_t start_ns, int64_t end_ns) {
    unsigned char id[SPAN_ID_BYTES], any_bit = 0;
    Phase *phase = &filling->phases[filling->phase_count++];
    read_hex(id, filling->extent.id, sizeof id);
    for (size_t at = 0; at < sizeof id; at++) any_bit |= id[at] ^= (unsigned char)(kind->mask >> 8 * at);
    if (!any_bit) id[0] = 1;
    *phase = (Phase){kind->name, {.start_ns = start_ns, .end_ns = end_ns}};
    write_hex(phase->extent.id, id, sizeof id);
}

/* `span_parts.phases`. */
void find_phases(Filling *filling) {
    const PhaseKind *kinds = filling->encoder->phases;
    Output *out = &filling->out;
    int measured = 0;
    for (int at = 0; at < PHASES; at++) measured += slot_value(filling->record, kinds[at].length) != Py_None;
    if (measured < 2 || !is_text(FIELD(filling, kind), "task")) return;

    enum { EXEC = 2 };
    int64_t at_ns = filling->extent.start_ns, exec_start_ns = 0;
    for (int at = 0; at < PHASES; at++) {
        PyObject *length = slot_value(filling->record, kinds[at].length);
        if (at == EXEC) exec_start_ns = at_ns;
        if (at == HOST_PHASES) at_ns = exec_start_ns;
        if (length == Py_None) continue;
        int64_t length_ns = integer_of(out, length), start_ns = at_ns;
        if (at >= HOST_PHASES) {
            int64_t latest_ns = difference_of(out, filling->extent.end_ns, length_ns);
            start_ns = Py_MAX(filling->extent.start_ns, Py_MIN(at_ns, latest_ns));
        }
        at_ns = sum_of(out, start_ns, length_ns);
        add_phase(filling, &kinds[at], start_ns, at_ns);
    }
}
