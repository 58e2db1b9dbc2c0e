// A stand-in for a profiler, which NVTX loads from NVTX_INJECTION64_PATH. It appends each event to $NVTX_TOOL_LOG.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CALLBACKS = 1, CORE2 = 5, RANGE_START = 2, RANGE_END = 3, REGISTER_STRING = 10, DOMAIN_CREATE = 12 };

typedef struct {
    uint16_t version, size;
    uint32_t category, color_type, color, payload_type, reserved;
    int64_t payload;
    int32_t message_type;
    const char *message;  // the handle of a registered string, which here is a copy of it
} Attributes;

typedef struct {
    size_t size;
    int (*functions_of)(int module, void ****table, unsigned *count);
} Callbacks;

static int output;
static uint64_t ranges;

static void note(const char *event, uint64_t id, const char *domain, int64_t payload, const char *name) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long now_ns = now.tv_sec * 1000000000LL + now.tv_nsec;
    dprintf(output, "%s %d %lu %d %lld %ld %s %s\n", event, getpid(), id, gettid(), now_ns, payload, domain, name);
}

static void *create_domain(const char *name) { return strdup(name); }

static void *register_string(void *domain, const char *text) { return strdup(text); }

static uint64_t start_range(void *domain, const Attributes *attributes) {
    uint64_t id = __atomic_add_fetch(&ranges, 1, __ATOMIC_RELAXED);
    note("start", id, domain, attributes->payload, attributes->message);
    return id;
}

static void end_range(void *domain, uint64_t id) { note("end", id, domain, 0, "-"); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    void ***table;
    unsigned count;
    if (!((const Callbacks *)export_table(CALLBACKS))->functions_of(CORE2, &table, &count)) return 0;
    output = open(getenv("NVTX_TOOL_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    *table[DOMAIN_CREATE] = create_domain;
    *table[REGISTER_STRING] = register_string;
    *table[RANGE_START] = start_range;
    *table[RANGE_END] = end_range;
    return 1;
}
