/* `append_if_in_place`. Waiting for the GIL between the checks and the write would give the program time to reuse the
 * descriptor, and would take most of a second beside many busy threads. */
#include "extension.h"

#include <errno.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { MOST_PIECES = 1024 };

static bool is_file(const struct stat *status, unsigned long long device, unsigned long long inode) {
    return status->st_dev == device && status->st_ino == inode;
}

PyObject *gputrace_append_if_in_place(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor, error = 0;
    unsigned long long device, inode;
    const char *path;
    PyObject *pieces;
    struct iovec parts[MOST_PIECES];
    struct stat status;
    ssize_t written = -1;
    if (!PyArg_ParseTuple(args, "iKKyO!", &descriptor, &device, &inode, &path, &PyTuple_Type, &pieces)) return NULL;
    int count = (int)Py_MIN(PyTuple_Size(pieces), MOST_PIECES);
    for (int at = 0; at < count; at++) {
        char *data;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(pieces, at), &data, &size) < 0) return NULL;
        parts[at] = (struct iovec){data, (size_t)size};
    }
    Py_BEGIN_ALLOW_THREADS
    if (!stat(path, &status) && is_file(&status, device, inode) && !fstat(descriptor, &status) &&
        is_file(&status, device, inode) && (written = writev(descriptor, parts, count)) < 0)
        error = errno;
    Py_END_ALLOW_THREADS
    if (error == EINTR) return PyLong_FromLong(0);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromSsize_t(written);
}
