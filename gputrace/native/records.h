/* What the writer's twins share. */
#ifndef GPUTRACE_RECORDS_H
#define GPUTRACE_RECORDS_H

#include "slots.h"
#include "span.h"

#pragma GCC visibility push(hidden)

#define ABSENT INT64_MIN              /* None, as a stamp or a length */
#define LONGEST_NS (INT64_MAX / 4)    /* 73 years. With stamps within this, no sum here overflows. */
#define FIELD(record, name) SLOT(record, Record, name)

static inline int64_t clamped(int64_t number, int64_t most) { return Py_MAX(-most, Py_MIN(number, most)); }

static inline int read_stamp(PyObject *stamp, int64_t *value) {
    *value = ABSENT;
    if (stamp == Py_None) return 0;
    TRY(read_integer(stamp, value));
    *value = clamped(*value, LONGEST_NS);
    return 0;
}

/* Set a field that is None so far. */
static inline int put_number(PyObject **field, int64_t number) {
    return number == ABSENT ? 0 : give(field, PyLong_FromLongLong(number));
}

static inline int expect_tuple(PyObject *object, Py_ssize_t fewest_items) {
    bool is_tuple = PyTuple_CheckExact(object) || PyTuple_Check(object);
    return is_tuple && PyTuple_Size(object) >= fewest_items ? 0 : (wrong_type("a longer tuple"), -1);
}

/* record_details.c. An id has one word of 64 bits or two, the highest first. */
PyObject *hex_of_words(const uint64_t *words, int count);
PyObject *hex_of_id(PyObject *id, int words);
int add_details_to(PyObject *record, Span *span, int64_t offset_ns, int64_t *gpu_wait_ns);

#pragma GCC visibility pop
#endif
