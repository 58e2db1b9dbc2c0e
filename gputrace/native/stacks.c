/* `thread_stacks` and `await_chain`. On 3.11 making a frame object can start a collection, whose finalisers let other
 * threads free the frames that are being read. So no collection may start until the last frame has been let go. */
#include "extension.h"

#include <limits.h>
#include <stdbool.h>
#include <unistd.h>

enum { MOST_FRAMES = 64, MOST_LINKS = 4096, OUT_OF_REACH = INT_MAX - 311 };

static pid_t sampling_in; /* a process id and not a flag, as a child that is forked in mid-sample is not sampling */
static long own_threshold;

/* Put the collector's first threshold out of reach, or put it back unless the program has set another meanwhile.
 * Turning the collector off would not do: an audit hook lets other threads run in mid-sample, and their own
 * `gc.disable()` could not be told from ours. It is off only in here, where no other thread can run. */
static int defer_collections(PyObject *gc, bool defer) {
    if (Py_Version >= 0x030C0000) return 0; /* these collect only between bytecodes */
    int was_enabled = PyGC_Disable();
    PyObject *done = NULL, *thresholds = PyObject_CallMethod(gc, "get_threshold", NULL);
    PyObject *first = thresholds ? PyTuple_GetItem(thresholds, 0) : NULL;
    long found = first ? PyLong_AsLong(first) : -1;
    if (!PyErr_Occurred()) {
        if (found != OUT_OF_REACH) own_threshold = found;
        done = PyObject_CallMethod(gc, "set_threshold", "l", defer ? (long)OUT_OF_REACH : own_threshold);
    }
    Py_XDECREF(thresholds);
    Py_XDECREF(done);
    if (was_enabled) PyGC_Enable();
    return done ? 0 : -1;
}

/* Return `walk(first, second)`, or None if another sample is being taken, which an audit hook makes possible. */
static PyObject *sample(PyObject *args, PyObject *(*walk)(PyObject *, PyObject *)) {
    PyObject *gc, *first, *second, *type, *error, *traceback;
    if (!PyArg_ParseTuple(args, "OOO!", &gc, &first, &PyTuple_Type, &second)) return NULL;
    pid_t process = getpid();
    if (sampling_in == process) Py_RETURN_NONE;
    if (defer_collections(gc, true) < 0) return NULL;
    sampling_in = process;
    PyObject *result = walk(first, second);
    sampling_in = 0;
    PyErr_Fetch(&type, &error, &traceback);
    if (defer_collections(gc, false) < 0) PyErr_Clear();
    PyErr_Restore(type, error, traceback);
    return result;
}

static PyObject *attribute(PyObject *owner, const char *name) {
    PyObject *interned = PyUnicode_InternFromString(name); /* or each look-up would take a place in the type cache */
    PyObject *value = interned ? PyObject_GetAttr(owner, interned) : NULL;
    Py_XDECREF(interned);
    return value;
}

static int append_position(PyObject *positions, PyObject *frame) {
    PyObject *offset = attribute(frame, "f_lasti");
    PyObject *position = offset ? Py_BuildValue("NN", PyFrame_GetCode((PyFrameObject *)frame), offset) : NULL;
    int status = position ? PyList_Append(positions, position) : -1;
    Py_XDECREF(position);
    return status;
}

static PyObject *finished(PyObject *positions) {
    PyObject *stack = PyErr_Occurred() ? NULL : PyList_AsTuple(positions);
    Py_XDECREF(positions);
    return stack;
}

static PyObject *stack_from(PyObject *innermost) {
    PyObject *positions = PyList_New(0), *frame = Py_NewRef(innermost);
    while (positions && frame && frame != Py_None && PyList_Size(positions) < MOST_FRAMES) {
        PyObject *caller = append_position(positions, frame) < 0 ? NULL : attribute(frame, "f_back");
        Py_DECREF(frame);
        frame = caller;
    }
    Py_XDECREF(frame);
    return finished(positions);
}

static PyObject *walk_threads(PyObject *current_frames, PyObject *idents) {
    PyObject *frames = PyObject_CallNoArgs(current_frames);
    PyObject *stacks = frames ? PyDict_New() : NULL;
    for (Py_ssize_t at = 0; stacks && at < PyTuple_Size(idents); at++) {
        PyObject *ident = PyTuple_GetItem(idents, at);
        PyObject *frame = PyLong_CheckExact(ident) ? PyDict_GetItem(frames, ident) : NULL;
        if (!frame) continue;
        PyObject *stack = stack_from(frame);
        if (!stack || PyDict_SetItem(stacks, ident, stack) < 0) Py_CLEAR(stacks);
        Py_XDECREF(stack);
    }
    Py_XDECREF(frames);
    return stacks;
}

/* The row of `kinds` for an object's exact type, or NULL. */
static PyObject *kind_of(PyObject *link, PyObject *kinds) {
    for (Py_ssize_t at = 0; at < PyTuple_Size(kinds); at++) {
        PyObject *kind = PyTuple_GetItem(kinds, at);
        if (PyTuple_GetItem(kind, 0) == (PyObject *)Py_TYPE(link)) return kind;
    }
    return NULL;
}

static int take_first(PyObject *referent, void *first) {
    *(PyObject **)first = Py_NewRef(referent);
    return 1;
}

/* What a link awaits or wraps. It is NULL for one that is running, whose value stack must not be read. */
static PyObject *next_link(PyObject *link, PyObject *kind) {
    PyObject *next = NULL;
    if (PyTuple_Size(kind) == 1) {
        traverseproc traverse = (traverseproc)PyType_GetSlot(Py_TYPE(link), Py_tp_traverse);
        if (traverse) traverse(link, take_first, &next);
        return next;
    }
    PyObject *flag = PyTuple_GetItem(kind, 3);
    PyObject *is_running = flag == Py_None ? Py_NewRef(Py_False) : PyObject_GetAttr(link, flag);
    if (is_running == Py_False) next = PyObject_GetAttr(link, PyTuple_GetItem(kind, 2));
    Py_XDECREF(is_running);
    return next;
}

static PyObject *walk_awaits(PyObject *coroutine, PyObject *kinds) {
    /* The links come first, all at one moment, because asking for a frame calls the audit hooks. */
    PyObject *links = PyList_New(0), *link = Py_NewRef(coroutine), *kind;
    while (links && link && PyList_Size(links) < MOST_LINKS && (kind = kind_of(link, kinds))) {
        PyObject *next = next_link(link, kind);
        if (next && PyTuple_Size(kind) > 1 && PyList_Append(links, link) < 0) Py_CLEAR(next);
        Py_DECREF(link);
        link = next;
    }
    Py_XDECREF(link);
    PyObject *positions = PyErr_Occurred() ? NULL : PyList_New(0);
    for (Py_ssize_t at = positions ? PyList_Size(links) : 0; at-- && PyList_Size(positions) < MOST_FRAMES;) {
        link = PyList_GetItem(links, at);
        PyObject *frame = PyObject_GetAttr(link, PyTuple_GetItem(kind_of(link, kinds), 1));
        bool failed = !frame || (frame != Py_None && append_position(positions, frame) < 0);
        Py_XDECREF(frame);
        if (failed) break;
    }
    Py_XDECREF(links);
    return finished(positions);
}

/* It runs no bytecode and calls no audit hook, so the collector's callbacks may use it. */
PyObject *gputrace_own_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    return stack_from(frame ? frame : Py_None);
}

PyObject *gputrace_thread_stacks(PyObject *Py_UNUSED(module), PyObject *args) { return sample(args, walk_threads); }

PyObject *gputrace_await_chain(PyObject *Py_UNUSED(module), PyObject *args) { return sample(args, walk_awaits); }
