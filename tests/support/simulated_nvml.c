// A stand-in for libnvidia-ml.so.1, for NVIDIA's own bindings to call. It has the two devices of simulated_cuda.c.
// Each figure is a file in the directory $SIMULATED_NVML, so that a test can change it under several processes. A
// figure with no file is not supported. A file NAME.N holds the figure of device N alone.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, VERSION_MISMATCH = 25 };
typedef unsigned long long u64;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { unsigned id, scope; long long time, latency; int type, status; u64 value; } field;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } process;

static int users, lists;

static int from_file(const char *name, const char *suffix, u64 *value) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("SIMULATED_NVML"), name, suffix);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fscanf(file, "%llu", value) == 1;
    return fclose(file), found;
}

static int figure(intptr_t device, const char *name, u64 *value) {
    u64 fault;
    while (from_file("hang", "", &fault)) usleep(10000);
    if (!users) return UNINITIALIZED;
    if (from_file("error", "", &fault)) return fault;
    return from_file(name, device == 1 ? ".0" : ".1", value) || from_file(name, "", value) ? OK : NOT_SUPPORTED;
}

static int small_figure(intptr_t device, const char *name, unsigned *value) {
    u64 wide = 0;
    int status = figure(device, name, &wide);
    return *value = wide, status;
}

// A counter that has gained the figure in each second since the host started.
static int counter(intptr_t device, const char *name, u64 *value) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int status = figure(device, name, value);
    return *value *= now.tv_sec + now.tv_nsec / 1e9, status;
}

int simulated_users(void) { return users; }
int simulated_lists(void) { return lists; }

int nvmlInitWithFlags(unsigned flags) {
    u64 fault;
    return from_file("init_error", "", &fault) ? (int)fault : (users++, OK);
}
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *device) {
    u64 mig = 0;
    from_file("mig", "", &mig);
    for (*device = 1; *device <= 2; ++*device) {
        char own[64];
        snprintf(own, sizeof own, "%s-00000000-0000-0000-0000-00000000%02llx%02x", mig ? "MIG" : "GPU", mig, (int)*device);
        if (!strcmp(uuid, own)) return OK;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetName(intptr_t device, char *name, unsigned size) { return snprintf(name, size, "Simulated H100"), OK; }
int nvmlDeviceGetUtilizationRates(intptr_t device, unsigned *rates) { return small_figure(device, "utilization", rates); }
int nvmlDeviceGetPowerUsage(intptr_t device, unsigned *mw) { return small_figure(device, "power", mw); }
int nvmlDeviceGetEnforcedPowerLimit(intptr_t device, unsigned *mw) { return small_figure(device, "power_limit", mw); }
int nvmlDeviceGetTotalEnergyConsumption(intptr_t device, u64 *mj) { return counter(device, "power", mj); }

int nvmlDeviceGetClockInfo(intptr_t device, int which, unsigned *mhz) {
    return which == 1 ? small_figure(device, "clock", mhz) : INVALID_ARGUMENT;
}
int nvmlDeviceGetMaxClockInfo(intptr_t device, int which, unsigned *mhz) {
    return which == 1 ? small_figure(device, "clock_max", mhz) : INVALID_ARGUMENT;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t device, memory_v2 *memory) {
    if (memory->version != (sizeof *memory | 2 << 24)) return VERSION_MISMATCH;
    return figure(device, "memory_used", &memory->used) ?: figure(device, "memory_total", &memory->total);
}

int nvmlDeviceGetCurrentClocksEventReasons(intptr_t device, u64 *bits) { return figure(device, "reasons", bits); }
int nvmlDeviceGetCurrentClocksThrottleReasons(intptr_t device, u64 *bits) { return figure(device, "old_reasons", bits); }

int nvmlDeviceGetFieldValues(intptr_t device, int count, field *fields) {
    for (field *each = fields; each < fields + count; each++) {
        char name[32];
        snprintf(name, sizeof name, "field_%u", each->id);
        each->type = 3;  // unsigned long long
        each->status = counter(device, name, &each->value);
    }
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, unsigned *count, process *processes) {
    unsigned room = *count;
    int status = small_figure(device, "processes", count);
    if (status || *count > room) return status ?: INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++) processes[at] = (process){900000 + at, 1 << 30};  // the host's pids
    return lists++, OK;
}
