/* The twin of `_exec_block` in gputrace/capture/task.py, and the type of the block that it gives. */
#include "span.h"

enum { SUSPENDS = 0x20 | 0x80 | 0x200 }; /* the flags of a generator's code, a coroutine's and an async generator's */

PyTypeObject *gputrace_exec_block;

typedef struct {
    PyObject_HEAD
    PyObject *task, *stream;
    Span *span; /* while it is entered */
    Py_ssize_t depth, span_depth; /* entering twice is a misuse, whose exit must change nothing */
    bool hold;
} ExecBlock;

/* `style_of` in gputrace/capture/caller_frame.py, for the frame that is running. */
static int find_style(Style *style) {
    int64_t flags;
    *style = (Style){.holds_executor = true};
    OWNED PyObject *frame = Py_XNewRef(OBJECT(PyEval_GetFrame()));
    if (!frame) return 0;
    OWNED PyObject *code = OBJECT(PyFrame_GetCode((PyFrameObject *)frame));
    OWNED PyObject *number = PyObject_GetAttr(code, names.co_flags);
    TRY(number ? read_integer(number, &flags) : -1);
    if (!(flags & SUSPENDS) && PyEval_GetGlobals() != bound.contextlib_globals) return 0;
    OWNED PyObject *found = CALL(bound.style_of, frame);
    if (!found || !PyTuple_GetItem(found, 1)) return -1;
    *style = (Style){PyTuple_GetItem(found, 0) == Py_True, PyTuple_GetItem(found, 1) == Py_True};
    return 0;
}

static PyObject *enter(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    ExecBlock *block = (ExecBlock *)self;
    OWNED PyObject *task = Py_NewRef(block->task), *stream = Py_NewRef(block->stream);
    Span *span = NULL;
    Style style;
    if (check_room() < 0 || find_style(&style) < 0 || task_begin_exec(task, stream, block->hold, style, &span) < 0)
        if (ignore_raised(PyExc_RecursionError) < 0) return NULL;
    block->depth++;
    if (span) block->span_depth = block->depth, give((PyObject **)&block->span, OBJECT(span));
    return Py_NewRef(task);
}

TWIN(exit) {
    ExecBlock *block = (ExecBlock *)self;
    if (!takes(count, 3, 3)) return NULL;
    if (!block->depth || block->depth-- != block->span_depth || !block->span) return Py_NewRef(Py_None);
    OWNED Span *span = block->span;
    block->span = NULL;
    if (span_leave(span, args[1]) == 0) return Py_NewRef(Py_None);
    return ignore_raised(PyExc_RecursionError) < 0 ? NULL : CALL(bound.leave_activity, span, Py_None);
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    ExecBlock *block = (ExecBlock *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(block->task);
    Py_VISIT(block->stream);
    Py_VISIT(block->span);
    return 0;
}

static int clear(PyObject *self) {
    ExecBlock *block = (ExecBlock *)self;
    assign(&block->task, Py_None);
    assign(&block->stream, Py_None);
    Py_CLEAR(block->span);
    return 0;
}

static void deallocate(PyObject *self) {
    ExecBlock *block = (ExecBlock *)self;
    PyObject_GC_UnTrack(self);
    /* From 3.14, Ctrl-C can land between `__enter__` and the block. The exception frees this with no `__exit__`. */
    if (block->span && PyErr_Occurred()) span_leave_raising(block->span);
    Py_XDECREF(block->task);
    Py_XDECREF(block->stream);
    Py_XDECREF(OBJECT(block->span));
    PyObject_GC_Del(self);
    Py_DECREF(gputrace_exec_block);
}

TWIN(exec_block) {
    int hold = takes(count, 3, 3) ? PyObject_IsTrue(args[2]) : -1;
    ExecBlock *block = hold < 0 ? NULL : (ExecBlock *)PyType_GenericAlloc(gputrace_exec_block, 0);
    if (block) block->task = Py_NewRef(args[0]), block->stream = Py_NewRef(args[1]), block->hold = hold;
    return OBJECT(block);
}

/* A copy of a task is that task, so the block serves as its own copy. */
static PyObject *itself(PyObject *self, PyObject *Py_UNUSED(memo)) { return Py_NewRef(self); }

static PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL}, ROW("__exit__", exit),
    {"__copy__", itself, METH_NOARGS, NULL}, {"__deepcopy__", itself, METH_O, NULL}, LAST_ROW,
};

static PyType_Slot slots[] = {
    {Py_tp_traverse, traverse}, {Py_tp_clear, clear}, {Py_tp_dealloc, deallocate}, {Py_tp_methods, methods}, {0, NULL},
};

PyType_Spec gputrace_exec_block_spec = {
    .name = "gputrace.native._extension.ExecBlock",
    .basicsize = sizeof(ExecBlock),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};

PyMethodDef gputrace_block_twins[] = {ROW("_exec_block", exec_block), LAST_ROW};
