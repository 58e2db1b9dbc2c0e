/* The type `SpanFields`, and the random ids. */
#include "span.h"

#include <structmember.h>

PyTypeObject *gputrace_span_fields;

/* The state of xoshiro256++, whose period is long enough that the ids of two processes never run into each other. */
static uint64_t state[4] = {1, 2, 3, 4};

static uint64_t rotated(uint64_t word, int by) { return word << by | word >> (64 - by); }

static uint64_t draw(void) {
    uint64_t drawn = rotated(state[0] + state[3], 23) + state[0], shifted = state[1] << 17;
    state[2] ^= state[0];
    state[3] ^= state[1];
    state[1] ^= state[2];
    state[0] ^= state[3];
    state[2] ^= shifted;
    state[3] = rotated(state[3], 45);
    return drawn;
}

TWIN(seed_ids) {
    char *seed;
    Py_ssize_t size;
    if (!takes(count, 1, 1) || PyBytes_AsStringAndSize(args[0], &seed, &size) < 0) return NULL;
    if (size != sizeof state) return PyErr_Format(PyExc_ValueError, "the seed must have %zu bytes", sizeof state);
    memcpy(state, seed, sizeof state);
    return Py_NewRef(Py_None);
}

/* One int from up to three words, the highest first. The stable ABI can make a long one only from text. */
static PyObject *joined(const uint64_t *words, int count) {
    char digits[3 * 16 + 1] = {0};
    for (int at = 0; at < 16 * count; at++)
        digits[at] = "0123456789abcdef"[words[at / 16] >> (60 - 4 * (at % 16)) & 15];
    return PyLong_FromString(digits, NULL, 16);
}

PyObject *span_trace_id(Span *span) { return joined((uint64_t[]){span->trace_high, span->trace_low}, 2); }

static PyObject *get_random_ids(PyObject *self, void *Py_UNUSED(closure)) {
    Span *span = (Span *)self;
    uint64_t words[] = {span->span_id, span->trace_high, span->trace_low};
    if (span->random_ids == Py_None && give(&span->random_ids, joined(words, 3)) < 0) return NULL;
    return Py_NewRef(span->random_ids);
}

static int set_random_ids(PyObject *self, PyObject *ids, void *Py_UNUSED(closure)) {
    if (!ids || !PyLong_CheckExact(ids)) return wrong_type("an int"), -1;
    OWNED PyObject *width = PyLong_FromLong(64);
    OWNED PyObject *middle = width ? PyNumber_Rshift(ids, width) : NULL;
    OWNED PyObject *high = middle ? PyNumber_Rshift(middle, width) : NULL;
    if (!high) return -1;
    Span *span = (Span *)self;
    span->span_id = PyLong_AsUnsignedLongLongMask(high);
    span->trace_high = PyLong_AsUnsignedLongLongMask(middle);
    span->trace_low = PyLong_AsUnsignedLongLongMask(ids);
    assign(&span->random_ids, ids);
    return 0;
}

static PyObject *get_randomness(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(((Span *)self)->trace_low << 8 >> 8);
}

static PyObject *allocate(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    Span *span = (Span *)PyType_GenericAlloc(type, 0);
    if (!span) return NULL;
#define SET_NONE(name) span->name = Py_NewRef(Py_None);
    SPAN_OBJECTS(SET_NONE) SET_NONE(random_ids)
    assign(&span->kind, names.task);
    assign(&span->result, names.ok);
    assign(&span->timings, bound.empty);
    assign(&span->links, bound.empty);
    assign(&span->members, bound.empty);
    span->span_id = draw(), span->trace_high = draw(), span->trace_low = draw();
    return OBJECT(span);
}

static int take_site(Span *span, PyObject *site) {
    assign(&span->site, site);
    EXPECT(bound.buffer, Buffer);
    return GET(bound.buffer, Buffer, needs_writer) == Py_True ? done(CALL_METHOD(bound.buffer, names.start_writer)) : 0;
}

static int initialise(PyObject *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *site;
    return PyArg_UnpackTuple(args, "Span", 1, 1, &site) ? take_site((Span *)self, site) : -1;
}

/* `kind(site)` */
Span *span_new(PyObject *kind, PyObject *site) {
    bool is_direct = kind == bound.Span && kind != Py_None;
    OWNED PyObject *span = is_direct ? allocate((PyTypeObject *)kind, NULL, NULL) : CALL(kind, site);
    if (!span || !as_span(span) || (is_direct && take_site((Span *)span, site) < 0)) return NULL;
    return (Span *)Py_NewRef(span);
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Span *span = (Span *)self;
    Py_VISIT(Py_TYPE(self));
#define VISIT(name) if (span->name != Py_None) Py_VISIT(span->name);
    SPAN_OBJECTS(VISIT)
    return 0;
}

static int clear(PyObject *self) {
    Span *span = (Span *)self;
#define CLEAR(name) assign(&span->name, Py_None);
    SPAN_OBJECTS(CLEAR)
    return 0;
}

/* A long chain of spans is freed without recursion because each is of a Python subclass, whose own step does that. */
static void deallocate(PyObject *self) {
    Span *span = (Span *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
#define RELEASE(name) Py_XDECREF(span->name);
    SPAN_OBJECTS(RELEASE) RELEASE(random_ids)
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

#define OBJECT_MEMBER(name) {#name, T_OBJECT_EX, offsetof(Span, name), 0, NULL},
#define FLAG_MEMBER(name) {#name, T_BOOL, offsetof(Span, name), 0, NULL},

static PyMemberDef members[] = {
    SPAN_OBJECTS(OBJECT_MEMBER) SPAN_FLAGS(FLAG_MEMBER)
    {"stage", T_INT, offsetof(Span, stage), 0, NULL},
    {"payload_size", T_PYSSIZET, offsetof(Span, payload_size), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyGetSetDef properties[] = {
    {"random_ids", get_random_ids, set_random_ids, NULL, NULL},
    {"randomness", get_randomness, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, allocate},      {Py_tp_init, initialise}, {Py_tp_traverse, traverse}, {Py_tp_clear, clear},
    {Py_tp_dealloc, deallocate}, {Py_tp_members, members}, {Py_tp_getset, properties}, {0, NULL},
};

PyType_Spec gputrace_span_spec = {
    .name = "gputrace.native._extension.SpanFields",
    .basicsize = sizeof(Span),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};

PyMethodDef gputrace_span_twins[] = {ROW("_seed_ids", seed_ids), LAST_ROW};
