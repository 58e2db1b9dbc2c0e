/* Write numbers and text as Python's `repr` and `json` do. */
#include "output.h"

#include <math.h>

enum { FIRST_ROOM = 4096 };

static const Text NO_TEXT = {"", 0};

bool grow_output(Output *out, size_t more) {
    size_t room = 2 * (out->size + more) + FIRST_ROOM;
    char *data = more < PY_SSIZE_T_MAX / 4 ? PyMem_Realloc(out->data, room) : NULL;
    if (data) *out = (Output){data, out->size, room, false};
    else out->failed = true;
    return data;
}

Text text_of(Output *out, PyObject *text) {
    Py_ssize_t size;
    if (out->failed) return NO_TEXT;
    const char *data = PyUnicode_CheckExact(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    if (data) return (Text){data, (size_t)size};
    PyErr_Clear(); /* half of a surrogate pair */
    out->failed = true;
    return NO_TEXT;
}

Text id_of(Output *out, PyObject *hex_digits, size_t bytes) {
    Text id = text_of(out, hex_digits);
    unsigned char is_wrong = id.size != 2 * bytes;
    for (size_t at = 0; at < id.size; at++)
        is_wrong |= ((unsigned char)(id.data[at] - '0') > 9) & ((unsigned char)(id.data[at] - 'a') > 5);
    out->failed |= is_wrong;
    return is_wrong ? NO_TEXT : id;
}

int64_t integer_of(Output *out, PyObject *number) {
    int overflow = 1;
    int64_t value = !out->failed && PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : 0;
    out->failed |= overflow != 0;
    return overflow ? 0 : value;
}

int64_t sum_of(Output *out, int64_t first, int64_t second) {
    int64_t sum;
    out->failed |= __builtin_add_overflow(first, second, &sum);
    return out->failed ? 0 : sum;
}

int64_t difference_of(Output *out, int64_t first, int64_t second) {
    int64_t difference;
    out->failed |= __builtin_sub_overflow(first, second, &difference);
    return out->failed ? 0 : difference;
}

void put_encoded(Output *out, PyObject *bytes_or_text) {
    char *data;
    Py_ssize_t size;
    if (out->failed) return;
    if (!PyBytes_CheckExact(bytes_or_text)) put_text(out, text_of(out, bytes_or_text));
    else if (!PyBytes_AsStringAndSize(bytes_or_text, &data, &size)) put_bytes(out, data, (size_t)size);
}

void put_result(Output *out, PyObject *bytes_or_text) {
    out->failed |= !bytes_or_text;
    put_encoded(out, bytes_or_text);
    Py_XDECREF(bytes_or_text);
}

void put_decimal(Output *out, int64_t number) {
    char digits[20], *end = digits + sizeof digits, *first = end;
    uint64_t left = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--first = (char)('0' + left % 10);
    while (left /= 10);
    if (number < 0) *--first = '-';
    put_bytes(out, first, (size_t)(end - first));
}

void put_float(Output *out, PyObject *number) {
    double value = !out->failed && PyFloat_CheckExact(number) ? PyFloat_AsDouble(number) : NAN;
    char *digits = isfinite(value) ? PyOS_double_to_string(value, 'r', 0, Py_DTSF_ADD_DOT_0, NULL) : NULL;
    if (digits) put_bytes(out, digits, strlen(digits));
    else out->failed = true;
    PyMem_Free(digits);
}

static void put_code_unit(Output *out, uint32_t unit) {
    char escape[6] = {'\\', 'u'};
    write_hex(escape + 2, (unsigned char[]){(unsigned char)(unit >> 8), (unsigned char)unit}, 2);
    put_bytes(out, escape, sizeof escape);
}

/* Escape the character that begins here, in UTF-8 that Python wrote, and return its length. */
static size_t put_escape(Output *out, const unsigned char *first) {
    static const char NAMED[] = "\"\\\b\f\n\r\t", NAMES[] = "\"\\bfnrt";
    const char *named = memchr(NAMED, *first, sizeof NAMED - 1);
    size_t length = *first < 0x80 ? 1 : *first < 0xE0 ? 2 : *first < 0xF0 ? 3 : 4;
    uint32_t code = length == 1 ? *first : *first & (0x7Fu >> length);
    for (size_t at = 1; at < length; at++) code = code << 6 | (first[at] & 0x3Fu);
    if (named) {
        put_bytes(out, (char[]){'\\', NAMES[named - NAMED]}, 2);
    } else if (code < 0x10000) {
        put_code_unit(out, code);
    } else {
        put_code_unit(out, 0xD800 | (code - 0x10000) >> 10);
        put_code_unit(out, 0xDC00 | (code & 0x3FF));
    }
    return length;
}

void put_escaped(Output *out, PyObject *text) {
    Text whole = text_of(out, text);
    const unsigned char *at = (const unsigned char *)whole.data, *end = at + whole.size;
    while (at < end) {
        const unsigned char *plain = at;
        while (at < end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\') at++;
        put_bytes(out, plain, (size_t)(at - plain));
        if (at < end) at += put_escape(out, at);
    }
}

void write_hex(char *digits, const unsigned char *bytes, size_t count) {
    for (size_t at = 0; at < count; at++) {
        digits[2 * at] = "0123456789abcdef"[bytes[at] >> 4];
        digits[2 * at + 1] = "0123456789abcdef"[bytes[at] & 15];
    }
}

/* Of the digits, only the letters have bit 6, and their low bits count from 1. */
static int digit_value(char digit) { return (digit & 15) + 9 * (digit >> 6); }

void read_hex(unsigned char *bytes, const char *digits, size_t count) {
    for (size_t at = 0; at < count; at++)
        bytes[at] = (unsigned char)(digit_value(digits[2 * at]) << 4 | digit_value(digits[2 * at + 1]));
}
