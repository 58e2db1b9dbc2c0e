/* A growing run of bytes, and the ways to write a value into it.
 *
 * What cannot be written, as it has another type or range than a `Record` promises, sets `failed`. Nothing is written
 * after that, so a caller checks once, at its end. */
#ifndef GPUTRACE_OUTPUT_H
#define GPUTRACE_OUTPUT_H

#include "extension.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(hidden)

typedef struct {
    char *data; /* from PyMem_Realloc */
    size_t size, room;
    bool failed;
} Output;

typedef struct {
    const char *data; /* borrowed from an object */
    size_t size;
} Text;

bool grow_output(Output *out, size_t more);

/* Add `size` bytes, and return where to write them, or NULL. */
static inline char *extend_output(Output *out, size_t size) {
    if (out->failed || (size >= out->room - out->size && !grow_output(out, size))) return NULL;
    out->size += size;
    return out->data + out->size - size;
}

static inline void put_bytes(Output *out, const void *data, size_t size) {
    char *place = extend_output(out, size);
    if (place) memcpy(place, data, size);
}

#define PUT(out, literal) put_bytes(out, "" literal, sizeof literal - 1)

/* These give "" or 0 when they fail. */
Text text_of(Output *out, PyObject *text);
Text id_of(Output *out, PyObject *hex_digits, size_t bytes);
int64_t integer_of(Output *out, PyObject *number);
int64_t sum_of(Output *out, int64_t first, int64_t second);
int64_t difference_of(Output *out, int64_t first, int64_t second);

static inline void put_text(Output *out, Text text) { put_bytes(out, text.data, text.size); }

void put_encoded(Output *out, PyObject *bytes_or_text);
/* The same for a new reference, which it releases. NULL, from a call that raised, fails. */
void put_result(Output *out, PyObject *bytes_or_text);
void put_decimal(Output *out, int64_t number);
void put_float(Output *out, PyObject *number);
void put_escaped(Output *out, PyObject *text); /* as JSON has it between quotes, in ASCII */

void write_hex(char *digits, const unsigned char *bytes, size_t count);
void read_hex(unsigned char *bytes, const char *digits, size_t count);

#pragma GCC visibility pop
#endif
