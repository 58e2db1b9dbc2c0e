/* The twins of `site_for` in gputrace/core/sites.py and of `site_of` in gputrace/capture/labels.py. */
#include "labels.h"
#include "span.h"

PyObject *site_for(PyObject *const *given, Py_ssize_t count) {
    OWNED PyObject *labels = PyTuple_New(count);
    for (Py_ssize_t at = 0; labels && at < count; at++)
        if (set_item(labels, at, Py_NewRef(given[at])) < 0) return NULL;
    if (!labels) return NULL;
    PyObject *site = PyDict_GetItemWithError(bound.sites, labels);
    if (site) return Py_NewRef(site);
    return PyErr_Occurred() && ignore_raised(PyExc_Exception) < 0 ? NULL : CALL(bound.new_site, labels);
}

TWIN(site_for) { return site_for(args, count); }

TWIN(site_of) {
    PyObject *given[POOL + 1];
    if (!takes(count, 1, 3)) return NULL;
    for (int at = MODEL; at <= POOL; at++)
        if (!(given[at] = PyTuple_GetItem(args[0], at))) return NULL;
    PyObject *function = count > 1 ? args[1] : Py_None,
             *action = count > 2 && given[ACTION] == Py_None ? args[2] : given[ACTION];
    PyObject *labels[] = {given[MODEL], action, given[MODEL_VERSION], function, given[EXECUTOR], given[POOL]};
    return site_for(labels, COUNT(labels));
}

PyMethodDef gputrace_site_twins[] = {ROW("site_for", site_for), ROW("site_of", site_of), LAST_ROW};
