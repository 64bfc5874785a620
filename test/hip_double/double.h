// A test double of libamdhip64.so: the calls that the runtime makes, held to what HIP documents.
//
// Work is queued, and done only when something waits for it, so a missing synchronisation shows.
// Device addresses are unmapped pages, so host code that touches one crashes. Nothing is ever reused,
// so a stale handle or pointer is always recognised.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum {
    hipSuccess = 0,
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorInvalidConfiguration = 9,
    hipErrorInvalidDevicePointer = 17,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorInvalidImage = 200,
    hipErrorNoBinaryForGpu = 209,
    hipErrorInvalidHandle = 400,
    hipErrorIllegalState = 401,
    hipErrorNotFound = 500,
    hipErrorNotReady = 600,
    hipErrorIllegalAddress = 700,
    hipErrorLaunchFailure = 719,
    hipErrorStreamCaptureUnsupported = 900,
    hipErrorStreamCaptureInvalidated = 901,
    hipErrorStreamCaptureWrongThread = 908,
    hipErrorUnknown = 999,
} Status;

enum { MAX_DEVICES = 4, MAX_ARGUMENTS = 256, MAX_LDS_BYTES = 65536 };

typedef enum { MEMORY, STREAM, EVENT, MODULE, FUNCTION, GRAPH, EXECUTABLE } Kind;

// With no count of chiplets, the double is a release of HIP that does not know the question.
typedef struct {
    char chip[256];
    int compute_units, integrated, chiplets;
} Gpu;

// The start of everything that has a handle.
typedef struct Object {
    Kind kind;
    int device;
    bool live;
    struct Object *older;
} Object;

// What the code object's metadata says of a kernel.
typedef struct {
    // The arguments are pointers, and then 64-bit scalars.
    uint32_t argument_count, pointer_count, max_block, required_block[3], lds_bytes;
} KernelInfo;

typedef struct {
    Object object;
    Object *module;
    char *name;
    KernelInfo info;
} Function;

typedef struct {
    Function *function;
    uint32_t grid[3], block[3];
    uintptr_t pointers[MAX_ARGUMENTS];
} Launch;

// hipKernelNodeParams.
typedef struct {
    uint32_t block[3];
    void **extra;
    Function *function;
    uint32_t grid[3];
    void **parameters;
    uint32_t lds_bytes;
} KernelNode;

typedef struct {
    uintptr_t destination, source;
    size_t nbytes;
    // For an upload, the host's bytes as they were at the call.
    void *staged;
} Copy;

typedef struct Stream Stream;

// The point after a stream's first `count` operations.
typedef struct {
    Stream *stream;
    uint64_t count;
} Point;

typedef struct Operation {
    enum { LAUNCH, COPY, WAIT } kind;
    union {
        Launch launch;
        Copy copy;
        Point wait;
    };
    struct Operation *next;
} Operation;

typedef struct {
    Operation *first, *last;
} Queue;

// Implemented in Python, where the metadata reader and the simulator are.
typedef struct {
    Status (*load)(Object *module, const void *image, size_t nbytes, const char *chip);
    void (*unload)(Object *module);
    Status (*describe)(Object *module, const char *kernel, KernelInfo *info);
    Status (*simulate)(Object *module, const char *kernel, const uint32_t *grid, const uint32_t *block,
                       uint32_t count, void *const *addresses, const size_t *sizes);
    void (*observe)(const char *call);
} Callbacks;

// state.c
extern Callbacks callbacks;
extern Gpu gpus[MAX_DEVICES];
extern int device_count;
extern _Thread_local int current_device;
Status begin_call(const char *name);
Status end_call(Status status);
Status reject(Status status, const char *reason);
void *create(Kind kind, size_t nbytes);
void *find(const void *handle, Kind kind);
Object *newest_object(void);
Status destroy(const void *handle, Kind kind);

// memory.c
void *backing(uintptr_t address, size_t nbytes, int device, size_t *remaining);
Status perform_copy(Copy *copy, int device);

// modules.c
Status perform_launch(const Launch *launch, int device);
Status read_node(const KernelNode *node, Launch *launch);

// streams.c
Status enqueue(void *stream, Operation operation);
Status synchronize_stream(void *stream);
Status synchronize_device(void);
Status check_not_capturing(void);
void reset_streams(void);

#define TRY(call)                                  \
    do {                                           \
        Status status_ = (call);                   \
        if (status_ != hipSuccess) return status_; \
    } while (0)

#define REQUIRE(condition, status, reason)               \
    do {                                                 \
        if (!(condition)) return reject(status, reason); \
    } while (0)

// Defines an entry point. Its body runs under one lock, unless a failure is injected.
#define HIP_CALL(name, parameters, arguments)                                   \
    static Status name##_body parameters;                                       \
    EXPORT Status name parameters {                                             \
        Status status = begin_call(#name);                                      \
        return end_call(status == hipSuccess ? name##_body arguments : status); \
    }                                                                           \
    static Status name##_body parameters
