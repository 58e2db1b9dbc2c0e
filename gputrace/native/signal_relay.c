/* A signal handler that wakes a thread, and then calls Python's own. Python can wake one only through a descriptor,
 * which it would go on writing to after the program had closed it and opened something else there. */
#include "extension.h"

#include <errno.h>
#include <semaphore.h>
#include <stdbool.h>
#include <unistd.h>

static sem_t signalled;
static bool is_ready;
static void (*volatile next_handler)(int);
static volatile pid_t signalled_process; /* a child inherits the semaphore's count, or shares it until it execs */

static void relay(int number) {
    int saved = errno;
    signalled_process = getpid();
    sem_post(&signalled);
    errno = saved;
    next_handler(number);
}

PyObject *gputrace_relay_signal_to(PyObject *Py_UNUSED(module), PyObject *address) {
    void *handler = PyLong_AsVoidPtr(address);
    if (!handler) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the handler's address is 0");
    if (!is_ready && sem_init(&signalled, 0, 0) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    is_ready = true;
    next_handler = (void (*)(int))handler;
    return PyLong_FromVoidPtr((void *)relay);
}

PyObject *gputrace_wait_for_signal(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    if (!is_ready) return PyErr_Format(PyExc_RuntimeError, "no signal is being relayed");
    Py_BEGIN_ALLOW_THREADS
    while (sem_wait(&signalled) < 0 || signalled_process != getpid()) continue;
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
