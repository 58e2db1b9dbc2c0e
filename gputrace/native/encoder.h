/* What the formats share. Each fills, for one record, the templates that its file in exporters/encoding/ made.
 * That file is the reference, and both give the same bytes. */
#ifndef GPUTRACE_ENCODER_H
#define GPUTRACE_ENCODER_H

#include "output.h"
#include "slots.h"

#pragma GCC visibility push(hidden)

enum { TRACE_ID_BYTES = 16, SPAN_ID_BYTES = 8, HOST_PHASES = 4, PHASES = 6, MOST_LABELS = 48, MOST_OWN_FIELDS = 160 };

/* The fields of `Record` that have a place of their own in a span. The others come from the tables. */
#define PLACED_FIELDS(EACH) \
    EACH(trace_id) EACH(span_id) EACH(parent_span_id) EACH(start_ns) EACH(end_ns) EACH(resource) EACH(kind) \
    EACH(result) EACH(attributes) EACH(marks) EACH(links) EACH(error_type) EACH(error_message) EACH(error_stack)

typedef struct {
    Slot slot;
    PyObject *type, *key; /* the key is encoded */
} OwnField;

typedef struct {
    PyObject *name;
    Slot length;
    uint64_t mask; /* which turns the task's id into the phase's */
} PhaseKind;

typedef struct Filling Filling;

/* Every object here is borrowed from `arguments`, through tuples alone. */
typedef struct {
    PyObject_HEAD
    PyObject *arguments;
    void (*put_spans)(Filling *);
    PyObject *(*item_of)(const char *, Py_ssize_t);
    PyTypeObject *record_type;
    PyObject *templates, *keys, *relations, *with_error, *resource_of;
#define DECLARE(name) Slot name;
    PLACED_FIELDS(DECLARE)
#undef DECLARE
    Py_ssize_t label_count, own_count;
    Slot labels[MOST_LABELS];
    OwnField own[MOST_OWN_FIELDS];
    PhaseKind phases[PHASES];
} Encoder;

/* A span's place in its trace and in time. The ids are copies, so that they outlast any call into Python. */
typedef struct {
    char id[2 * SPAN_ID_BYTES];
    int64_t start_ns, end_ns;
} Extent;

typedef struct {
    PyObject *name;
    Extent extent;
} Phase;

/* One call's work, and the record that it is at. */
struct Filling {
    const Encoder *encoder;
    Output out;
    PyObject *record, *body, *phase_bodies; /* the last two are its template */
    char trace_id[2 * TRACE_ID_BYTES], parent_id[2 * SPAN_ID_BYTES];
    bool has_parent;
    Extent extent;
    Phase phases[PHASES];
    int phase_count;
    PyObject *resource, *encoded_resource; /* of the latest document; both are owned */
    time_t second; /* of its time */
    char date[sizeof "1970-01-01T00:00:00"];
};

#define FIELD(filling, name) slot_value((filling)->record, (filling)->encoder->name)
#define DIGITS(array) ((Text){array, sizeof array})

typedef void PutPair(Filling *filling, PyObject *first, PyObject *second);
typedef void PutLink(Filling *filling, Text trace_id, Text span_id, PyObject *relation);

/* Each of these calls `put` for every item, with `separator` between two. */
void put_own_fields(Filling *filling, PutPair *put_key_and_value);
void put_attributes(Filling *filling, PutPair *put_key_and_value, const char *separator);
void put_marks(Filling *filling, PutPair *put_name_and_time, const char *separator);
void put_links(Filling *filling, PutLink *put, const char *separator);

bool has_items(Filling *filling, PyObject *dict_or_tuple);
bool has_error(Filling *filling);
/* These two run Python code, after which nothing that was borrowed from the record may be used. */
void put_cached(Filling *filling, PyObject *cache, PyObject *key);
void put_with_error(Filling *filling);

void find_phases(Filling *filling);

void put_protobuf_spans(Filling *filling);
void put_json_spans(Filling *filling);
void put_documents(Filling *filling);
void put_bulk_documents(Filling *filling);

#pragma GCC visibility pop
#endif
