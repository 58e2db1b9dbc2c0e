/* The twins of `Timeline._pairs` and `_take_marks` in gputrace/cuda/timeline.py, with `Clock.host_time_ns` from
 * clock.py. One thread at a time reads, so the numbers that only it uses are copied here and written back at the end.
 */
#include "timeline.h"

typedef struct {
    PyObject *timeline, *clock, *pool, *open; /* the caller holds them */
    int64_t seen_ns, cursor, not_ready_ns;
    int64_t anchor_position, known_position, known_ns, fixed_until_ns;
    int64_t drift, close_ns, fixed_for_ns, long_ns, rounding_ns;
} Reading;

static int64_t host_time_ns(Reading *r, int64_t position, int64_t earliest_ns) {
    int64_t distance = position - r->known_position, expected_ns = r->known_ns + distance, time_ns = expected_ns;
    int64_t drift_ns = Py_ABS(distance) / r->drift;
    bool is_close = r->seen_ns - earliest_ns < r->close_ns;
    if (earliest_ns > expected_ns - drift_ns || !r->known_ns) time_ns = earliest_ns;
    else if (expected_ns > r->seen_ns) time_ns = is_close ? earliest_ns : r->seen_ns;
    if (!r->known_ns || (distance >= 0 ? time_ns != expected_ns : time_ns > expected_ns + drift_ns))
        r->known_position = position, r->known_ns = time_ns;
    if (is_close) r->fixed_until_ns = r->seen_ns + r->fixed_for_ns;
    return time_ns;
}

static Interval *open_at(Reading *r, Py_ssize_t depth) { return as_interval(PyList_GetItem(r->open, depth)); }

static int advance(Reading *r, int64_t position) {
    Py_ssize_t depth = PyList_Size(r->open);
    if (position <= r->cursor) return 0;
    Interval *owner = depth ? open_at(r, depth - 1) : NULL;
    if (owner) owner->share_ns += position - r->cursor;
    r->cursor = position;
    return depth && !owner ? -1 : 0;
}

static int give_back(PyObject *pool, PyObject *event) {
    int is_kept = is_event(event) ? PyObject_RichCompareBool(event, GET(pool, EventPool, withheld), Py_EQ) : 1;
    return is_kept ? Py_MIN(is_kept, 0) : PyList_Append(GET(pool, EventPool, _free), event);
}

static int close_interval(Reading *r, Interval *interval) {
    TRY(timeline_add_pending(r->timeline, -1));
    Py_ssize_t depth = PyList_Size(r->open) - 1;
    while (depth >= 0 && PyList_GetItem(r->open, depth) != OBJECT(interval)) depth--;
    if (depth >= 0) TRY(PyList_SetSlice(r->open, depth, depth + 1, NULL));
    Interval *around = depth > 0 ? open_at(r, depth - 1) : NULL;
    if (around) around->share_ns += interval->share_ns;
    else if (depth > 0) return -1;
    TRY(give_back(r->pool, interval->start));
    return give_back(r->pool, interval->end);
}

static int note_overlap(Interval *interval, Interval *other) {
    if (other && other->thread != interval->thread && !other->is_dropped) {
        other->overlapped |= interval->basis != SUSPECTED;
        interval->overlapped |= other->basis != SUSPECTED;
    }
    return other ? 0 : -1;
}

static int take_start(Reading *r, Interval *interval, int64_t offset_ns) {
    int64_t position = interval->position = r->anchor_position + offset_ns;
    interval->start_ns = host_time_ns(r, position, Py_MAX(interval->start_recorded_ns, r->not_ready_ns));
    if (interval->is_dropped) return 0;
    PyObject *ended = GET(r->timeline, Timeline, _last_ended);
    Interval *last = Py_IS_TYPE(ended, gputrace_interval) ? (Interval *)ended : NULL;
    bool is_early = last && last->thread != interval->thread && position < r->cursor - r->rounding_ns;
    Py_ssize_t depth = PyList_Size(r->open);
    if (depth || is_early) TRY(advance(r, position));
    else r->cursor = position;
    for (Py_ssize_t at = 0; at < depth; at++) TRY(note_overlap(interval, open_at(r, at)));
    if (is_early) TRY(note_overlap(interval, last));
    return PyList_Insert(r->open, interval->basis >= SEEN_INSIDE ? 0 : depth, OBJECT(interval));
}

static PyObject *new_times(Reading *r, const int64_t numbers[4], bool is_overlapped) {
    OWNED PyObject *place = Py_NewRef(GET(r->timeline, Timeline, _names)), *items = PyTuple_New(8);
    for (int at = 0; items && at < 8; at++) {
        PyObject *item = at < 4    ? PyLong_FromLongLong(numbers[at])
                         : at == 4 ? PyBool_FromLong(is_overlapped)
                                   : Py_XNewRef(PyTuple_GetItem(place, at - 5));
        if (set_item(items, at, item) < 0) return NULL;
    }
    return new_named_tuple(bound.Times, Py_XNewRef(items));
}

static int take_end(Reading *r, Interval *interval, int64_t elapsed_ns, PyObject *finished) {
    bool has_start = is_event(interval->start);
    int64_t gpu_ns = has_start ? elapsed_ns : 0, lead_ns = interval->lead_ns;
    int64_t position = (has_start ? interval->position : r->anchor_position) + elapsed_ns;
    int64_t end_ns = host_time_ns(r, position, Py_MAX(interval->end_recorded_ns, r->not_ready_ns));
    if (has_start) {
        TRY(advance(r, position));
        assign(SLOT(r->timeline, Timeline, _last_ended), OBJECT(interval));
    }
    int64_t start_ns = gpu_ns < r->long_ns ? Py_MAX(end_ns - gpu_ns, interval->start_recorded_ns) : interval->start_ns;
    int64_t numbers[] = {start_ns - lead_ns, Py_MAX(start_ns, end_ns), gpu_ns + lead_ns,
                         Py_MIN(interval->share_ns, gpu_ns)};
    interval->share_ns = 0;
    TRY(close_interval(r, interval));
    OWNED PyObject *times = new_times(r, numbers, interval->overlapped);
    OWNED PyObject *outcome = times ? PyTuple_Pack(2, interval, times) : NULL;
    return outcome ? PyList_Append(finished, outcome) : -1;
}

/* A new reference to the interval of a mark. */
static Interval *read_mark(PyObject *marks, Py_ssize_t at, int64_t *kind) {
    PyObject *mark = PyList_GetItem(marks, at);
    Interval *interval = mark ? as_interval(PyTuple_GetItem(mark, 1)) : NULL;
    return !interval || read_integer(PyTuple_GetItem(mark, 0), kind) < 0 ? NULL
                                                                         : (Interval *)Py_NewRef(OBJECT(interval));
}

static Py_ssize_t take_marks(Reading *r, PyObject *marks, PyObject *elapsed, PyObject *finished) {
    Py_ssize_t taken = 0, used = 0;
    for (int64_t kind, elapsed_ns; taken < PyList_Size(marks); taken++) {
        OWNED Interval *interval = read_mark(marks, taken, &kind);
        if (!interval) return -1;
        if (kind == DROP) {
            TRY(close_interval(r, interval));
            continue;
        }
        if (used >= PyList_Size(elapsed)) break;
        TRY(read_integer(PyList_GetItem(elapsed, used++), &elapsed_ns));
        TRY(kind == START ? take_start(r, interval, elapsed_ns) : take_end(r, interval, elapsed_ns, finished));
        r->not_ready_ns = 0;
    }
    return PyErr_Occurred() ? -1 : taken;
}

#define KEPT_NUMBERS(DO) \
    DO(r->timeline, Timeline, cursor) DO(r->timeline, Timeline, not_ready_ns) \
    DO(r->clock, Clock, known_position) DO(r->clock, Clock, known_ns) DO(r->clock, Clock, fixed_until_ns)
#define LOAD(owner, kind, name) READ(owner, kind, _##name, &r->name);
#define STORE(owner, kind, name) WRITE(owner, kind, _##name, r->name);

static int load(Reading *r) {
    EXPECT(r->clock, Clock);
    EXPECT(r->pool, EventPool);
    TRY(PyList_Size(r->open));
    KEPT_NUMBERS(LOAD)
    READ(r->clock, Clock, anchor_position, &r->anchor_position);
    TRY(read_integer(bound.DRIFT, &r->drift));
    TRY(read_integer(bound.CLOSE_NS, &r->close_ns));
    TRY(read_integer(bound.FIXED_FOR_NS, &r->fixed_for_ns));
    TRY(read_integer(bound.LONG_NS, &r->long_ns));
    return read_integer(bound.ROUNDING_NS, &r->rounding_ns);
}

static int store(Reading *r) {
    KEPT_NUMBERS(STORE)
    return 0;
}

TWIN(take_marks) {
    if (!takes(count, 3, 3)) return NULL;
    if (!IS(self, Timeline)) return wrong_type("a Timeline");
    OWNED PyObject *clock = Py_NewRef(GET(self, Timeline, _clock)), *pool = Py_NewRef(GET(self, Timeline, _pool));
    OWNED PyObject *open = Py_NewRef(GET(self, Timeline, _open)), *marks = Py_NewRef(GET(self, Timeline, _reading));
    Reading reading = {.timeline = self, .clock = clock, .pool = pool, .open = open};
    if (read_integer(args[1], &reading.seen_ns) < 0 || load(&reading) < 0) return NULL;
    Py_ssize_t taken = take_marks(&reading, marks, args[0], args[2]);
    return taken < 0 || store(&reading) < 0 ? NULL : PyLong_FromSsize_t(taken);
}

static int add_pairs(PyObject *pairs, PyObject *marks, PyObject *anchor) {
    int64_t kind;
    for (Py_ssize_t at = 0; at < PyList_Size(marks); at++) {
        OWNED Interval *interval = read_mark(marks, at, &kind);
        if (!interval) return -1;
        if (kind != START && interval->is_dropped) {
            PyObject *mark = Py_BuildValue("iO", DROP, interval);
            TRY(mark ? PyList_SetItem(marks, at, mark) : -1);
            continue;
        }
        if (kind != START && !is_event(interval->end)) break;
        PyObject *event = kind == START ? interval->start : interval->end;
        TRY(PyList_Append(pairs, event));
        TRY(PyList_Append(pairs, kind != START && is_event(interval->start) ? interval->start
                                 : is_event(anchor)                         ? anchor
                                                                            : event));
    }
    return PyErr_Occurred() ? -1 : 0;
}

TWIN(pairs) {
    if (!takes(count, 1, 1)) return NULL;
    if (!IS(self, Timeline)) return wrong_type("a Timeline");
    OWNED PyObject *marks = Py_NewRef(GET(self, Timeline, _reading)), *pairs = PyList_New(0);
    return !pairs || add_pairs(pairs, marks, args[0]) < 0 ? NULL : Py_NewRef(pairs);
}

PyMethodDef gputrace_timeline_twins[] = {ROW("Timeline._pairs", pairs), ROW("Timeline._take_marks", take_marks),
                                         LAST_ROW};
