/* A small stand-in for libcuda.so.1. Nothing runs: a stream is the monotonic time at which its queue drains.
 *
 * The cu* functions are what gputrace sees, and are counted. The program_* functions play the traced program.
 * The environment gives SIMULATED_DEVICES (0 to 2), SIMULATED_DRIFT_PPM, SIMULATED_INIT_ERROR and SIMULATED_MIG.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LATENCY_NS = 5000, RELAXED = 2, NAMES = 64 };
typedef unsigned long long id_number;
typedef struct { int device, is_active, fault, is_green; int64_t drains_at; } context;
typedef struct { context *context; id_number id; int is_blocking, is_capturing; int64_t drains_at; } stream;
typedef struct { context *context; int64_t runs_at; } event;

static context contexts[2] = {{.device = 0}, {.device = 1}};
static context green = {.is_green = 1}; /* a part of device 0 */
static stream legacy[2], green_default;
static _Thread_local stream per_thread[2];
static _Thread_local context *stack[16];
static _Thread_local int top, capture_mode; /* stack[0] stays NULL */
static _Atomic id_number last_id = 10;
static _Atomic int captures, blocking_captures, capture_is_broken;
static int is_started, is_forked, has_one_queue;
static struct { char name[48]; _Atomic long count, failures; int error; } tallies[NAMES];
static pthread_mutex_t tallies_lock = PTHREAD_MUTEX_INITIALIZER, driver_lock = PTHREAD_MUTEX_INITIALIZER;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int tally(const char *name) {
    size_t length = strncmp(name, "cu", 2) ? strlen(name) : strcspn(name, "_"); /* without "_v2" */
    int row = 0;
    pthread_mutex_lock(&tallies_lock);
    while (tallies[row].name[0] && (strlen(tallies[row].name) != length || memcmp(tallies[row].name, name, length)))
        row++;
    memcpy(tallies[row].name, name, length);
    pthread_mutex_unlock(&tallies_lock);
    return row;
}

static int violation(const char *what, int error) {
    fprintf(stderr, "simulated driver: violation: %s\n", what);
    tallies[tally("violations")].count++;
    return error;
}

static int admit(int row) {
    tallies[row].count++;
    if (is_forked) return violation("a call after a fork", 3);
    pthread_mutex_lock(&driver_lock);
    pthread_mutex_unlock(&driver_lock);
    if (tallies[row].failures > 0) return tallies[row].failures--, tallies[row].error;
    return is_started ? 0 : 3;
}

#define FAIL_ON(expression) do { int error = (expression); if (error) return error; } while (0)
#define CALL static int row = -1; if (row < 0) row = tally(__func__); FAIL_ON(admit(row))

static void after_fork(void) { is_forked = is_started; tallies_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
static void start(void) { if (!is_started) pthread_atfork(NULL, NULL, after_fork); is_started = 1; }

static context *primary_of(context *c) { return c ? contexts + c->device : NULL; }

static int resolve(stream **s, context *c) {
    if ((uintptr_t)*s <= 2) {
        if (!c) return 201;
        *s = c->is_green ? &green_default : ((uintptr_t)*s == 2 ? per_thread : legacy) + c->device;
        if (!(*s)->id) **s = (stream){.context = c, .id = ++last_id, .is_blocking = 1};
    }
    return (*s)->context->fault;
}

static int joins_capture(stream *s) { return s == legacy + s->context->device && blocking_captures; }

static int64_t enqueue(stream *s, int64_t duration) {
    int64_t begins = now() + LATENCY_NS;
    if (begins < s->drains_at) begins = s->drains_at;
    if (has_one_queue && begins < s->context->drains_at) begins = s->context->drains_at;
    s->drains_at = begins + duration;
    if (s->context->drains_at < s->drains_at) s->context->drains_at = s->drains_at;
    return begins;
}

static int drain(stream *s) {
    struct timespec until = {s->drains_at / 1000000000, s->drains_at % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) {}
    return 0;
}

static int has_passed(context *c, int64_t time) {
    FAIL_ON(c->fault);
    if (captures && capture_mode != RELAXED) return capture_is_broken = 1, violation("a query in a capture", 900);
    return now() < time ? 600 : 0;
}

static stream *new_stream(context *c, int is_blocking) {
    stream *s = malloc(sizeof *s);
    *s = (stream){.context = c, .id = ++last_id, .is_blocking = is_blocking};
    return s;
}

static int device_memory;

int cuGetErrorName(int code, const char **name) {
    *name = code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : code == 4 ? "CUDA_ERROR_DEINITIALIZED"
          : code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return !*name;
}
int cuInit(unsigned flags) {
    tallies[tally("inits")].count++;
    FAIL_ON(setting("SIMULATED_DEVICES", 2) ? setting("SIMULATED_INIT_ERROR", 0) : 100);
    return start(), 0;
}
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { CALL; return *count = setting("SIMULATED_DEVICES", 2), 0; }
int cuDeviceGetName(char *name, int size, int device) { CALL; return snprintf(name, size, "Simulated GPU"), 0; }
int cuDeviceGetUuid(char *uuid, int device) { CALL; return memset(uuid, 0, 16), uuid[15] = device + 1, 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) {
    FAIL_ON(cuDeviceGetUuid(uuid, device));
    return uuid[14] = setting("SIMULATED_MIG", 0), 0;
}
int cuDevicePrimaryCtxGetState(int device, int *flags, int *on) { CALL; return *on = contexts[device].is_active, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { CALL; return 0; }
int cuDevicePrimaryCtxRetain(context **c, int device) {
    CALL;
    *c = contexts + device;
    tallies[tally("contexts_created")].count += !(*c)->is_active;
    return (*c)->is_active = 1, 0;
}
int cuCtxGetCurrent(context **c) { CALL; return *c = stack[top], 0; }
int cuCtxGetDevice(int *device) { CALL; return top ? *device = stack[top]->device, 0 : 201; }
int cuCtxGetId(context *c, id_number *id) { CALL; return c || (c = stack[top]) ? *id = c->device + 1 + 2 * c->is_green, 0 : 201; }
int cuCtxPushCurrent_v2(context *c) {
    CALL;
    if (c->is_green) violation("a green context may be current on another thread", 0);
    return top < 15 ? stack[++top] = c, 0 : violation("no pops", 2);
}
int cuCtxPopCurrent_v2(context **c) { CALL; return top ? *c = stack[top--], 0 : violation("nothing to pop", 201); }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    CALL;
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

#define ON_STREAM CALL; FAIL_ON(resolve(&s, stack[top]))
int cuStreamCreate(stream **s, unsigned flags) { CALL; return top ? *s = new_stream(stack[top], !flags), 0 : 201; }
int cuStreamGetCtx(stream *s, context **c) { ON_STREAM; return *c = s->context, 0; }
int cuStreamGetCtx_v2(stream *s, context **primary, context **part) {
    ON_STREAM;
    return *primary = primary_of(s->context), *part = s->context->is_green ? s->context : NULL, 0;
}
int cuStreamGetId(stream *s, id_number *id) { ON_STREAM; return *id = s->id, 0; }
int cuStreamGetFlags(stream *s, int *flags) { ON_STREAM; return *flags = !s->is_blocking, 0; }
int cuStreamIsCapturing(stream *s, int *is) { ON_STREAM; return *is = s->is_capturing, joins_capture(s) ? 906 : 0; }
int cuStreamQuery(stream *s) { ON_STREAM; return has_passed(s->context, s->drains_at); }
int cuStreamSynchronize(stream *s) { ON_STREAM; return tallies[tally("syncs")].count++, drain(s); }
int cuMemAlloc_v2(void **memory, size_t size) { CALL; return *memory = &device_memory, 0; }
int cuMemsetD32Async(void *memory, unsigned value, size_t words, stream *s) { ON_STREAM; return enqueue(s, words / 100), 0; }

int cuEventCreate(event **e, unsigned flags) {
    CALL;
    FAIL_ON(top ? stack[top]->fault : 201);
    *e = malloc(sizeof **e);
    **e = (event){.context = stack[top]};
    return tallies[tally("live_events")].count++, 0;
}
int cuEventRecord(event *e, stream *s) {
    ON_STREAM;
    if (primary_of(e->context) != primary_of(s->context) || primary_of(e->context) != primary_of(stack[top]))
        return violation("a record across contexts", 400);
    if (s->is_capturing || joins_capture(s)) return capture_is_broken = 1, violation("a record in a capture", 0);
    return e->runs_at = enqueue(s, 0), 0;
}
int cuEventQuery(event *e) { CALL; return has_passed(e->context, e->runs_at); }
int cuEventElapsedTime_v2(float *ms, event *a, event *b) {
    CALL;
    if (a->context != b->context || !a->runs_at || !b->runs_at) return violation("an unrelated pair", 400);
    FAIL_ON(has_passed(a->context, a->runs_at > b->runs_at ? a->runs_at : b->runs_at));
    return *ms = (b->runs_at - a->runs_at) * (1 + setting("SIMULATED_DRIFT_PPM", 0) / 1e6) / 1e6, 0;
}

static context *activate(int device) { return start(), contexts[device].is_active = 1, contexts + device; }
void program_use(int device) { top += !top; stack[top] = activate(device); }
stream *program_stream(int device, int is_blocking) { return new_stream(activate(device), is_blocking); }
void program_use_green(void) { program_use(0); stack[top] = &green; }
stream *program_green_stream(void) { return activate(0), new_stream(&green, 0); }
int64_t program_launch(stream *s, int device, int64_t duration) {
    int error = resolve(&s, stack[top] == &green ? &green : activate(device));
    return error ? -error : s->is_capturing ? 0 : enqueue(s, duration);
}
int program_synchronize(stream *s, int device) { FAIL_ON(resolve(&s, activate(device))); return drain(s); }
int program_capture(stream *s, int begins) { /* returns whether the capture was broken */
    s->is_capturing = begins;
    captures += begins ? 1 : -1;
    blocking_captures += s->is_blocking * (begins ? 1 : -1);
    return capture_is_broken;
}
void program_share_one_queue(int on) { has_one_queue = on; }
void program_call_under_lock(void (*callback)(void)) {
    pthread_mutex_lock(&driver_lock);
    callback();
    pthread_mutex_unlock(&driver_lock);
}
void program_fault(int device, int code) { contexts[device].fault = code; }
void program_fail(const char *name, int code, long times) {
    tallies[tally(name)].error = code;
    tallies[tally(name)].failures = times;
}
long program_count(const char *name) { return tallies[tally(name)].count; }
