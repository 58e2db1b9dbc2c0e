/* The twins of the functions in gputrace/capture/start.py. */
#include "labels.h"
#include "span.h"

enum { TRACE_ID, SPAN_ID, SAMPLED, THRESHOLD }; /* places in `Identity` */

static int fill_root(Span *span, PyObject *items) {
    int64_t least, random_bits;
    EXPECT(span->site, Site);
    EXPECT(bound.buffer, Buffer);
    OWNED PyObject *thresholds = Py_NewRef(GET(bound.buffer, Buffer, thresholds));
    OWNED PyObject *model = Py_NewRef(GET(span->site, Site, model));
    int has_own = PySequence_Contains(thresholds, model);
    TRY(has_own);
    TRY(set_item(items, THRESHOLD, PyObject_GetItem(thresholds, has_own ? model : bound.any_model)));
    TRY(read_integer(PyTuple_GetItem(items, THRESHOLD), &least));
    TRY(read_integer(bound.RANDOM_BITS, &random_bits));
    TRY(set_item(items, SAMPLED, PyBool_FromLong((int64_t)(span->trace_low & (uint64_t)random_bits) >= least)));
    return set_item(items, TRACE_ID, span_trace_id(span));
}

/* What `identity_of` in gputrace/core/identity.py does for a task with no pending parent. */
static int work_out_identity(Span *task) {
    bool is_root = task->parent == Py_None;
    OWNED PyObject *like = Py_NewRef(is_root ? bound.root_identity : task->parent);
    Py_ssize_t count = PyTuple_Size(like);
    OWNED PyObject *items = count < 0 ? NULL : PyTuple_New(count);
    if (!items) return -1;
    for (Py_ssize_t at = 0; at < count; at++) TRY(set_item(items, at, Py_NewRef(PyTuple_GetItem(like, at))));
    TRY(set_item(items, SPAN_ID, PyLong_FromUnsignedLongLong(task->span_id)));
    if (is_root) TRY(fill_root(task, items));
    OWNED PyObject *identity = new_named_tuple(OBJECT(Py_TYPE(bound.root_identity)), Py_NewRef(items));
    if (!identity) return -1;
    if (task->identity == Py_None) assign(&task->identity, identity);
    return 0;
}

static int adopt_outer(Span *span, Span *outer) {
    bool is_alone = outer->group == Py_None && outer->within == Py_None && outer->pending_parent == Py_None;
    if (!is_alone || !is_text(outer->kind, names.task)) return done(CALL(bound.adopt_outer, span, outer));
    if (outer->identity == Py_None) TRY(work_out_identity(outer));
    assign(&span->parent, outer->identity);
    return 0;
}

/* Note the innermost open scope and OpenTelemetry's context. */
int span_look_around(Span *span) {
    EXPECT(bound.otel, Otel);
    OWNED PyObject *current = Py_NewRef(GET(bound.otel, Otel, current));
    TRY(give(&span->otel_context, PyObject_CallNoArgs(current)));
    OWNED PyObject *scope = get_innermost();
    if (!scope) return -1;
    if (scope != Py_None) assign(&span->outer, first_open(scope));
    return 0;
}

static int find_parent(Span *span, PyObject *given) {
    TRY(span_look_around(span));
    OWNED PyObject *context = Py_NewRef(span->otel_context), *outer = Py_NewRef(span->outer);
    if (outer != Py_None && !as_span(outer)) return -1;
    bool is_known = outer != Py_None && context == ((Span *)outer)->otel_context;
    int is_foreign = given != Py_None ? 1 : is_known ? 0 : PyObject_IsTrue(context);
    if (is_foreign) return is_foreign < 0 ? -1 : done(CALL(bound.adopt_foreign, span, given));
    return outer != Py_None && adopt_outer(span, (Span *)outer) < 0 ? ignore_raised(PyExc_RecursionError) : 0;
}

/* `given` has the labels from ACTION_ID to PARENT in their places. */
static Span *start_with(PyObject *site, PyObject *const *given, PyObject *kind) {
    OWNED Span *span = span_new(kind, site);
    if (!span || find_parent(span, given[PARENT]) < 0) return NULL;
    bool has_details = false;
    for (int at = ACTION_ID; at <= AFTER; at++) has_details |= given[at] != Py_None;
    if (has_details && span_add_details(span, given[ACTION_ID], given[SIZE], given[ATTRIBUTES], given[AFTER]) < 0)
        return NULL;
    return (Span *)Py_NewRef(OBJECT(span));
}

/* `parent` is for where the labels have none. */
Span *span_start(PyObject *site, PyObject *labels, PyObject *parent, PyObject *kind) {
    PyObject *given[PARENT + 1];
    for (int at = ACTION_ID; at <= PARENT; at++)
        if (!(given[at] = PyTuple_GetItem(labels, at))) return NULL;
    if (given[PARENT] == Py_None) given[PARENT] = parent;
    return start_with(site, given, kind);
}

TWIN(start) {
    if (!takes(count, 1, 3)) return NULL;
    PyObject *labels = count > 1 ? args[1] : bound.NO_LABELS;
    return OBJECT(span_start(args[0], labels, Py_None, count > 2 ? args[2] : bound.Span));
}

static PyObject *queued(Span *span, PyObject *enqueued_ns) {
    assign(&span->enqueued_ns, enqueued_ns);
    assign(&span->outer, Py_None);
    assign(&span->otel_context, Py_None);
    return span_wait_in_queue(span) < 0 ? NULL : task_new(span);
}

TWIN(queued) { return takes(count, 2, 2) && as_span(args[0]) ? queued((Span *)args[0], args[1]) : NULL; }

TWIN(start_in_queue) {
    OWNED PyObject *now = takes(count, PARENT + 1, PARENT + 1) ? stamp_now() : NULL;
    if (!now) return NULL;
    PyObject *labels[] = {args[MODEL], args[ACTION], args[MODEL_VERSION], Py_None, args[EXECUTOR], args[POOL]};
    OWNED PyObject *site = site_for(labels, COUNT(labels));
    OWNED Span *span = site ? start_with(site, args, bound.Span) : NULL;
    return span ? queued(span, now) : NULL;
}

PyMethodDef gputrace_start_twins[] = {
    ROW("start", start), ROW("queued", queued), ROW("start_in_queue", start_in_queue), LAST_ROW,
};
