/* The twins of gputrace/schema/token_gaps.py. */
#include "records.h"

enum { MOST_BUCKETS = 640 };

typedef struct {
    int64_t *ns; /* from PyMem_Malloc */
    Py_ssize_t count;
} Gaps;

typedef struct {
    int64_t count, sum_ns;
} Bucket;

static void free_gaps(Gaps *gaps) { PyMem_Free(gaps->ns); }
#define GAPS(name) __attribute__((cleanup(free_gaps))) Gaps name = {NULL, 0}

static int subtract_times(const Py_buffer *times, Gaps *gaps) {
    int64_t before_ns = 0, time_ns;
    gaps->count = times->len / (Py_ssize_t)sizeof time_ns - 1;
    if (!times->format || strcmp(times->format, "q") || gaps->count < 1)
        return wrong_type("an array of two times or more"), -1;
    if (!(gaps->ns = PyMem_Malloc((size_t)gaps->count * sizeof *gaps->ns))) return PyErr_NoMemory(), -1;
    for (Py_ssize_t at = 0; at <= gaps->count; at++) {
        memcpy(&time_ns, (const char *)times->buf + (size_t)at * sizeof time_ns, sizeof time_ns);
        time_ns = clamped(time_ns, LONGEST_NS);
        if (at) gaps->ns[at - 1] = time_ns - before_ns;
        before_ns = time_ns;
    }
    return 0;
}

/* No Python code runs while it has the buffer, so no thread finds that the array cannot grow. */
static int read_gaps(PyObject *times, Gaps *gaps) {
    Py_buffer view;
    TRY(PyObject_GetBuffer(times, &view, PyBUF_FORMAT));
    int status = subtract_times(&view, gaps);
    PyBuffer_Release(&view);
    return status;
}

/* What sorting would put at this position, by Hoare's selection. It reorders the values. */
static int64_t select_at(int64_t *values, Py_ssize_t count, Py_ssize_t position) {
    for (Py_ssize_t first = 0, last = count - 1; first < last;) {
        int64_t pivot = values[position];
        Py_ssize_t low = first, high = last;
        while (low <= high) {
            while (values[low] < pivot) low++;
            while (values[high] > pivot) high--;
            if (low > high) break;
            int64_t value = values[low];
            values[low++] = values[high];
            values[high--] = value;
        }
        if (high < position) first = low;
        if (position < low) last = high;
    }
    return values[position];
}

TWIN(quartile_and_longest) {
    GAPS(gaps);
    if (!takes(count, 1, 1) || read_gaps(args[0], &gaps) < 0) return NULL;
    long long longest_ns = gaps.ns[0];
    for (Py_ssize_t at = 1; at < gaps.count; at++) longest_ns = Py_MAX(longest_ns, gaps.ns[at]);
    return Py_BuildValue("LL", (long long)select_at(gaps.ns, gaps.count, gaps.count / 4), longest_ns);
}

/* `bisect_left`, with no branch for the processor to guess. */
static Py_ssize_t bucket_of(const char *edges, Py_ssize_t edge_count, int64_t gap_ns) {
    Py_ssize_t first = 0;
    int64_t edge_ns;
    for (Py_ssize_t left = edge_count + 1; left > 1; left -= left / 2) {
        memcpy(&edge_ns, edges + (size_t)(first + left / 2 - 1) * sizeof edge_ns, sizeof edge_ns);
        first += edge_ns < gap_ns ? left / 2 : 0;
    }
    return first;
}

static int add_to_item(PyObject *totals, Py_ssize_t at, int64_t more) {
    int64_t total;
    PyObject *item = PyList_GetItem(totals, at);
    if (!item) return -1;
    TRY(read_integer(item, &total));
    PyObject *sum = PyLong_FromLongLong(clamped(total, 2 * LONGEST_NS) + more);
    return sum ? PyList_SetItem(totals, at, sum) : -1;
}

static int add_to_bucket(PyObject *buckets, Py_ssize_t number, Bucket more) {
    OWNED PyObject *key = PyLong_FromSsize_t(number);
    OWNED PyObject *totals = key ? Py_XNewRef(PyDict_GetItemWithError(buckets, key)) : NULL;
    if (!totals) {
        totals = PyErr_Occurred() ? NULL : Py_BuildValue("[LL]", (long long)more.count, (long long)more.sum_ns);
        return totals ? PyDict_SetItem(buckets, key, totals) : -1;
    }
    TRY(add_to_item(totals, 0, more.count));
    return add_to_item(totals, 1, more.sum_ns);
}

static int count_gaps(const Gaps *gaps, int64_t limit_ns, PyObject *usual, PyObject *long_ones, PyObject *positions) {
    char *edges;
    Py_ssize_t size;
    TRY(PyBytes_AsStringAndSize(bound.GAP_EDGES, &edges, &size));
    Py_ssize_t edge_count = size / (Py_ssize_t)sizeof(int64_t);
    if (edge_count >= MOST_BUCKETS) return wrong_type("fewer edges"), -1;
    Bucket counted[MOST_BUCKETS] = {0};
    for (Py_ssize_t at = 0; at < gaps->count; at++) {
        Py_ssize_t number = bucket_of(edges, edge_count, gaps->ns[at]);
        int64_t gap_ns = number ? gaps->ns[at] : 0;
        if (gaps->ns[at] <= limit_ns) {
            counted[number] = (Bucket){counted[number].count + 1, clamped(counted[number].sum_ns + gap_ns, LONGEST_NS)};
            continue;
        }
        TRY(add_to_bucket(long_ones, number, (Bucket){1, gap_ns}));
        OWNED PyObject *position = PyLong_FromSsize_t(at);
        TRY(position ? PyList_Append(positions, position) : -1);
    }
    for (Py_ssize_t number = 0; number <= edge_count; number++)
        if (counted[number].count) TRY(add_to_bucket(usual, number, counted[number]));
    return 0;
}

TWIN(count_gaps) {
    GAPS(gaps);
    int64_t limit_ns;
    if (!takes(count, 4, 4) || read_gaps(args[0], &gaps) < 0 || read_integer(args[1], &limit_ns) < 0) return NULL;
    if (!PyDict_CheckExact(args[2]) || !PyDict_CheckExact(args[3])) return wrong_type("two dicts");
    OWNED PyObject *positions = PyList_New(0);
    return positions && count_gaps(&gaps, limit_ns, args[2], args[3], positions) == 0 ? Py_NewRef(positions) : NULL;
}

PyMethodDef gputrace_gap_twins[] = {
    ROW("_quartile_and_longest", quartile_and_longest),
    ROW("_count_gaps", count_gaps),
    LAST_ROW,
};
