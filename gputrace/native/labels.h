/* The places in `Labels`, of gputrace/capture/labels.py. */
#ifndef GPUTRACE_LABELS_H
#define GPUTRACE_LABELS_H

enum { MODEL, ACTION, MODEL_VERSION, EXECUTOR, POOL, ACTION_ID, SIZE, ATTRIBUTES, AFTER, PARENT, STREAM };

#endif
