/* A libcuda that runs nothing, and writes down what it is asked to launch. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, CAPTURING_STREAM = 77, BROKEN_STREAM = 66, CONTEXT = 0x100 };
typedef struct { int id, pad, value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void* stream; Attribute* attributes; unsigned count; } Config;

static __thread uintptr_t contexts[8];
static __thread int depth;
static int shared_limit = 48 * 1024;
int launches, modules, events, parameter_counts[8];
volatile int has_ended;
uintptr_t recorded_on, made_to_wait;
uint64_t records[1 << 12][16];

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return 0;
}
int driver_version = 13000;
int cuDriverGetVersion(int* version) { return *version = driver_version, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return *context = CONTEXT + device, 0; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = contexts[depth], 0; }
int cuCtxPushCurrent(uintptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent(uintptr_t* context) { return *context = contexts[depth--], 0; }
int cuStreamIsCapturing(uintptr_t stream, int* status) { return *status = stream == CAPTURING_STREAM, 0; }
int cuStreamSynchronize(void* stream) { return 0; }
int cuFuncSetAttribute(void* function, int attribute, int value) { return shared_limit = value, 0; }

static uintptr_t functions;
int cuModuleLoadData(uintptr_t* module, const char* image) {
    *module = 1, functions = 0, ++modules;
    return memcmp(image, "\177ELF", 4) ? INVALID_VALUE : contexts[depth] ? 0 : INVALID_CONTEXT;
}
int cuModuleUnload(void* module) { return contexts[depth] ? --modules, 0 : INVALID_CONTEXT; }
int cuModuleGetFunction(uintptr_t* function, void* module, const char* name) { return *function = ++functions, 0; }

/* Where the latest module has been told to report a bad index: an address, and a tag. */
uint64_t index_report[2];
int cuModuleGetGlobal(void** address, size_t* bytes) { return *address = index_report, *bytes = sizeof index_report, 0; }
int cuMemHostAlloc(void** address, size_t bytes) { return *address = memset(malloc(bytes), 0xFF, bytes), 0; }
int cuMemcpyHtoDAsync(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return *mode = 0; }
int cuStreamCreate(uintptr_t* stream) { return *stream = 3, 0; }
int cuStreamDestroy(void* stream) { return 0; }
int cuCtxSynchronize(void) { return 0; }

int cuEventCreate(uintptr_t* event, unsigned flags) { return contexts[depth] ? *event = ++events, 0 : INVALID_CONTEXT; }
int cuEventDestroy(void* event) { return --events, 0; }
int cuEventRecord(void* event, uintptr_t stream) { return recorded_on = stream, 0; }
int cuStreamWaitEvent(uintptr_t stream, void* event, unsigned flags) { return made_to_wait = stream, 0; }
int cuEventSynchronize(void* event) {
    for (int n = 0; n < 10000 && !has_ended; n++) usleep(1000);
    return 0;
}

/* A map's first word is its address. */
int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, uint64_t address) { return *map = address, 0; }
int cuTensorMapReplaceAddress(uint64_t* map, uint64_t address) {
    return *map = address, (uintptr_t)map % 64 ? INVALID_VALUE : 0;
}

int cuLaunchKernelEx(const Config* config, uintptr_t function, uint64_t** parameters, void** extra) {
    if (config->shared > shared_limit || (uintptr_t)config->stream == BROKEN_STREAM) return INVALID_VALUE;
    uint64_t* record = records[__atomic_fetch_add(&launches, 1, __ATOMIC_RELAXED) % (1 << 12)];
    uint64_t head[] = {contexts[depth] - CONTEXT, (uintptr_t)config->stream, config->grid[0], config->block[0],
                       config->shared, config->count && config->attributes->value};
    memcpy(record, head, sizeof head);
    for (int n = 0; n < parameter_counts[function - 1]; n++) record[6 + n] = *parameters[n];
    return 0;
}
