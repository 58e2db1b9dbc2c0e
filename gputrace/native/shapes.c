/* Cut the slots out of the text of many spans, and number what is left. This is `gputrace.readers.spans.shapes.cut`,
 * which describes the text, the slots and the result. Only the command calls it, never a traced program.
 *
 * Letters are looked for only between the margins, and nothing is read further than a margin from a letter. */
#include "output.h"

enum { HEX = 1, INTEGER, LONG_INTEGER, TEXT };
enum { MARGIN = 128, LONGEST_TEXT = 64, LONGEST_KEY = 8 };

#define LENGTH(literal) (sizeof literal - 1)
#define COUNT(output, type) ((output).size / sizeof(type))

typedef unsigned char Byte;
typedef Byte Bytes __attribute__((vector_size(16)));

typedef struct {
    size_t start, end;
    uint64_t value;
    Byte marker; /* 0 if it is no slot */
} Slot;

typedef struct {
    uint64_t hash;
    size_t start, size, number; /* a size of 0 marks a free place in the table */
} Shape;

typedef struct {
    const Byte *text;
    size_t end; /* where the second margin begins */
    PyObject *exact_keys;
    Output slots;
} Search;

static Slot hex_at(const Byte *text, size_t start) {
    Slot slot = {start, start + 16, 0, 0};
    Byte is_wrong = 0;
    for (size_t at = start; at < slot.end; at++) {
        is_wrong |= ((Byte)(text[at] - '0') > 9) & ((Byte)(text[at] - 'a') > 5);
        slot.value = slot.value << 4 | (((text[at] & 15) + 9 * (text[at] >> 6)) & 15);
    }
    slot.marker = is_wrong ? 0 : HEX;
    return slot;
}

static Slot integer_at(const Byte *text, size_t start) {
    Slot slot = {start, start, 0, 0};
    while (slot.end < start + 19 && (Byte)(text[slot.end] - '0') <= 9)
        slot.value = slot.value * 10 + (text[slot.end++] - '0');
    if (slot.end > start && text[slot.end] == '"' && text[start] != '0' && slot.value <= INT64_MAX)
        slot.marker = slot.end == start + 19 ? LONG_INTEGER : INTEGER;
    return slot;
}

static Slot text_at(const Byte *text, size_t start) {
    size_t end = start;
    while (end < start + LONGEST_TEXT && text[end] != '"' && text[end] != '\\' && text[end] >= ' ') end++;
    return (Slot){start, end, 0, end > start && text[end] == '"' ? TEXT : 0};
}

static bool follows(const Byte *place, const char *ending, size_t size) { return !memcmp(place - size, ending, size); }

static bool is_exact(const Search *search, const Byte *key_end) {
    for (Py_ssize_t at = 0; at < PyTuple_Size(search->exact_keys); at++) {
        PyObject *key = PyTuple_GetItem(search->exact_keys, at);
        if (follows(key_end, PyBytes_AsString(key), (size_t)PyBytes_Size(key))) return true;
    }
    return false;
}

static void add_slot(Search *search, Slot slot) {
    if (slot.marker) put_bytes(&search->slots, &slot, sizeof slot);
}

static void add_slots_after(Search *search, size_t letter) {
    const Byte *text = search->text;
    size_t start = letter + (text[letter] == 'I'   ? LENGTH("Id\":\"")
                             : text[letter] == 'N' ? LENGTH("Nano\":\"")
                             : text[letter] == 't' ? LENGTH("tValue\":\"")
                                                   : LENGTH("_id\",\"value\":{\"stringValue\":\""));
    if (!follows(text + start, "\":\"", 3)) return;
    if (text[letter] == 'I') {
        add_slot(search, hex_at(text, start));
        if (text[start + 32] == '"' && text[start + 16] != '"') add_slot(search, hex_at(text, start + 16));
    } else if (text[letter] == '_') {
        const Byte *key_end = text + letter + LENGTH("_id");
        if (follows(key_end + 1, "_id\"", 4) && !is_exact(search, key_end)) add_slot(search, text_at(text, start));
    } else if (text[letter] == 'N' || !is_exact(search, text + start - LENGTH("\",\"value\":{\"intValue\":\""))) {
        add_slot(search, integer_at(text, start));
    }
}

static void find_slots(Search *search) {
    for (size_t at = MARGIN; at < search->end; at += sizeof(Bytes)) {
        Bytes this, next;
        memcpy(&this, search->text + at, sizeof this);
        memcpy(&next, search->text + at + 1, sizeof next);
        Bytes found = (Bytes)((this == 'I') | (this == 'N') | ((this == 't') & (next == 'V')) |
                              ((this == '_') & (next == 'i')));
        /* Each lane gets a bit of its own, and the multiplication adds up the eight of each half. */
        found &= (Bytes){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
        uint64_t halves[2], ones = UINT64_MAX / 255;
        memcpy(halves, &found, sizeof halves);
        for (uint64_t bits = halves[0] * ones >> 56 | halves[1] * ones >> 56 << 8; bits; bits &= bits - 1) {
            size_t letter = at + (size_t)__builtin_ctzll(bits);
            if (letter < search->end) add_slots_after(search, letter);
        }
    }
}

static bool opens_a_span(const Slot *slot) {
    size_t gap = slot[3].start - slot[2].end;
    return slot[0].end == slot[1].start && slot[2].marker == HEX &&
           gap == (slot[3].marker == HEX ? LENGTH("\",\"parentSpanId\":\"") : LENGTH("\",\"startTimeUnixNano\":\""));
}

/* List the start and the first slot of each span, and then the end of both. False if the text cannot be cut so. */
static bool find_spans(const Search *search, Output *starts, Output *first_slots) {
    const Slot *slots = (const Slot *)search->slots.data;
    size_t count = COUNT(search->slots, Slot), reached = MARGIN;
    for (size_t at = 0; at < count; reached = slots[at++].end) {
        bool opens = at + 3 < count && opens_a_span(slots + at);
        size_t start = slots[at].start - (opens ? LENGTH("{\"traceId\":\"") : 0);
        if (start < reached || (at == 0 && !(opens && start == MARGIN))) return false;
        if (!opens) continue;
        put_bytes(starts, &start, sizeof start);
        put_bytes(first_slots, &at, sizeof at);
    }
    put_bytes(starts, &search->end, sizeof search->end);
    put_bytes(first_slots, &count, sizeof count);
    return count && reached <= search->end;
}

static uint64_t hash_of(const char *text, size_t size) {
    uint64_t hash = size, word;
    for (size_t at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, text + at, sizeof word);
        hash = ((hash << 23 | hash >> 41) ^ word) * 0x9E3779B97F4A7C15;
    }
    return hash >> 32;
}

static void put_shape(Output *out, const Byte *text, size_t start, size_t end, const Slot *slot, const Slot *stop) {
    for (; slot < stop; start = slot++->end) {
        put_bytes(out, text + start, slot->start - start);
        put_bytes(out, &slot->marker, 1);
    }
    put_bytes(out, text + start, end - start);
}

static bool append_new(PyObject *list, PyObject *item) {
    bool is_done = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return is_done;
}

/* Append each distinct shape to `shapes`, and each span's number to `numbers`. False if memory runs out. */
static bool number_shapes(const Search *search, const size_t *starts, const size_t *first_slots, size_t spans,
                          PyObject *shapes, Output *numbers) {
    const Slot *slots = (const Slot *)search->slots.data;
    size_t places = 2 * spans, distinct = 0;
    Shape *table = PyMem_Calloc(places, sizeof *table);
    Output kept = {.failed = !table};
    for (size_t span = 0; span < spans; span++) {
        size_t start = kept.size;
        put_shape(&kept, search->text, starts[span], starts[span + 1], slots + first_slots[span],
                  slots + first_slots[span + 1]);
        if (kept.failed) break;
        const char *text = kept.data + start;
        Shape shape = {hash_of(text, kept.size - start), start, kept.size - start, distinct};
        Shape *place = table + shape.hash % places;
        while (place->size && (place->hash != shape.hash || place->size != shape.size ||
                               memcmp(kept.data + place->start, text, shape.size)))
            place = place + 1 < table + places ? place + 1 : table;
        if (place->size) {
            kept.size = start;
        } else {
            *place = shape;
            distinct++;
            kept.failed = !append_new(shapes, PyBytes_FromStringAndSize(text, (Py_ssize_t)shape.size));
        }
        put_bytes(numbers, &place->number, sizeof place->number);
    }
    PyMem_Free(table);
    PyMem_Free(kept.data);
    return !kept.failed && !numbers->failed;
}

static bool list_values(const Search *search, Output *values, PyObject *texts) {
    const Slot *slots = (const Slot *)search->slots.data;
    for (size_t at = 0; at < COUNT(search->slots, Slot); at++) {
        Slot slot = slots[at];
        if (slot.marker == TEXT) {
            const char *text = (const char *)search->text + slot.start;
            slot.value = (uint64_t)PyList_Size(texts);
            PyObject *decoded = PyUnicode_DecodeASCII(text, (Py_ssize_t)(slot.end - slot.start), NULL);
            if (!append_new(texts, decoded)) return false;
        }
        put_bytes(values, &slot.value, sizeof slot.value);
    }
    return !values->failed;
}

static PyObject *cut(Search *search) {
    Output starts = {0}, first_slots = {0}, numbers = {0}, values = {0};
    PyObject *shapes = PyList_New(0), *texts = shapes ? PyList_New(0) : NULL, *result = NULL;
    find_slots(search);
    if (texts && !search->slots.failed) {
        if (!find_spans(search, &starts, &first_slots))
            result = Py_NewRef(Py_None);
        else if (!starts.failed && !first_slots.failed && list_values(search, &values, texts) &&
                 number_shapes(search, (size_t *)starts.data, (size_t *)first_slots.data, COUNT(starts, size_t) - 1,
                               shapes, &numbers))
            result = Py_BuildValue("Oy#y#y#y#O", shapes, numbers.data, (Py_ssize_t)numbers.size, starts.data,
                                   (Py_ssize_t)starts.size, first_slots.data, (Py_ssize_t)first_slots.size, values.data,
                                   (Py_ssize_t)values.size, texts);
    }
    Output *outputs[] = {&search->slots, &starts, &first_slots, &numbers, &values};
    for (size_t at = 0; at < sizeof outputs / sizeof *outputs; at++) PyMem_Free(outputs[at]->data);
    Py_XDECREF(shapes);
    Py_XDECREF(texts);
    return result || PyErr_Occurred() ? result : PyErr_NoMemory();
}

PyObject *gputrace_cut_spans(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    PyObject *keys, *result = NULL;
    if (!PyArg_ParseTuple(args, "y*O!", &data, &PyTuple_Type, &keys)) return NULL;
    bool is_valid = data.len >= 2 * MARGIN;
    for (Py_ssize_t at = 0; at < PyTuple_Size(keys); at++)
        is_valid &= PyBytes_Check(PyTuple_GetItem(keys, at)) && PyBytes_Size(PyTuple_GetItem(keys, at)) <= LONGEST_KEY;
    if (is_valid) result = cut(&(Search){data.buf, (size_t)data.len - MARGIN, keys, {0}});
    else PyErr_SetString(PyExc_ValueError, "the text needs its margins, and each key must be at most 8 bytes");
    PyBuffer_Release(&data);
    return result;
}
