/* The twins of gputrace/pipeline/span_groups.py, and of `_untrack` in blame.py. */
#include "records.h"

enum { RECENT_GROUPS = 8 };

typedef struct {
    PyObject *site, *kind, *members; /* borrowed from the dict of groups, which only grows */
} Group;

/* Find the group of a span's kind and site, or begin it. */
static int find_group(PyObject *groups, Span *span, Group *group) {
    OWNED PyObject *site = Py_NewRef(span->site), *kind = Py_NewRef(span->kind);
    EXPECT(site, Site);
    OWNED PyObject *key = PyTuple_Pack(2, kind, site);
    PyObject *members = key ? PyDict_GetItemWithError(groups, key) : NULL;
    if (!members) {
        OWNED PyObject *fresh = PyErr_Occurred() ? NULL : PyList_New(0);
        if (!fresh) return -1;
        TRY(PyDict_SetItem(groups, key, members = fresh));
    }
    *group = (Group){site, kind, members};
    return 0;
}

static int sort_into(PyObject *groups, PyObject *spans) {
    Group recent[RECENT_GROUPS] = {0};
    for (Py_ssize_t at = 0, count = PyList_Size(spans); at < count; at++) {
        Span *span = as_span(PyList_GetItem(spans, at));
        if (!span) return -1;
        Group *group = &recent[((uintptr_t)span->site * 0x9E3779B97F4A7C15u >> 32) % RECENT_GROUPS];
        if (group->site != span->site || group->kind != span->kind) TRY(find_group(groups, span, group));
        TRY(PyList_Append(group->members, OBJECT(span)));
    }
    return 0;
}

TWIN(by_kind_and_site) {
    if (!takes(count, 1, 1)) return NULL;
    OWNED PyObject *spans = copy_as_list(args[0]), *groups = spans ? PyDict_New() : NULL;
    return !groups || sort_into(groups, spans) < 0 ? NULL : PyDict_Values(groups);
}

static int add_held(Span *span, int64_t *total_ns, PyObject *workers, PyObject **last_worker) {
    int64_t started_ns, completed_ns, members;
    if (!span->outermost || span->worker == Py_None) return 0;
    TRY(read_stamp(span->started_ns, &started_ns));
    TRY(read_stamp(span->completed_ns, &completed_ns));
    TRY(read_stamp(span->batch_size, &members));
    if (started_ns != ABSENT && completed_ns > started_ns) {
        int64_t held_ns = completed_ns - started_ns;
        *total_ns = Py_MIN(*total_ns + (members > 1 ? held_ns / members : held_ns), 2 * LONGEST_NS);
    }
    if (span->worker == *last_worker) return 0;
    OWNED PyObject *worker = Py_NewRef(*last_worker = span->worker); /* the set keeps it from then on */
    return PySet_Add(workers, worker);
}

TWIN(time_held) {
    if (!takes(count, 1, 1)) return NULL;
    OWNED PyObject *spans = copy_as_list(args[0]), *workers = spans ? PySet_New(NULL) : NULL;
    PyObject *last_worker = NULL;
    int64_t total_ns = 0;
    if (!workers) return NULL;
    for (Py_ssize_t at = 0, size = PyList_Size(spans); at < size; at++) {
        Span *span = as_span(PyList_GetItem(spans, at));
        if (!span || add_held(span, &total_ns, workers, &last_worker) < 0) return NULL;
    }
    return Py_BuildValue("LO", (long long)total_ns, workers);
}

TWIN(untrack) {
    if (!takes(count, 1, 1)) return NULL;
    if (!PyList_CheckExact(args[0])) return wrong_type("a list");
    for (Py_ssize_t at = 0, size = PyList_Size(args[0]); at < size; at++) {
        PyObject *hold = PyList_GetItem(args[0], at);
        if (PyTuple_CheckExact(hold)) PyObject_GC_UnTrack(hold);
    }
    return Py_NewRef(Py_None);
}

PyMethodDef gputrace_group_twins[] = {
    ROW("by_kind_and_site", by_kind_and_site),
    ROW("time_held", time_held),
    ROW("_untrack", untrack),
    LAST_ROW,
};
