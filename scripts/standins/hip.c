// A stand-in for libamdhip64.so.6: the part of the HIP runtime that IREE uses. A thread that has chosen no device
// works on the first, so unlike CUDA it asks for no context. Kernels take a little time and do nothing.
#include "gpu.h"

enum { PROPERTIES_SIZE = 792, ARCHITECTURE_NAME = 396 };  // of hipDeviceProp_t, as the unversioned symbol has it

// IREE insists that these exist.
#define UNSUPPORTED(name) int name(void) { return broken(NOT_SUPPORTED, #name, "the stand-in does not have it"); }
UNSUPPORTED(hipEventElapsedTime) UNSUPPORTED(hipFuncSetAttribute) UNSUPPORTED(hipGraphAddEmptyNode)
UNSUPPORTED(hipGraphAddEventRecordNode) UNSUPPORTED(hipGraphAddKernelNode) UNSUPPORTED(hipGraphAddMemsetNode)
UNSUPPORTED(hipGraphCreate) UNSUPPORTED(hipGraphDestroy) UNSUPPORTED(hipGraphExecDestroy)
UNSUPPORTED(hipGraphInstantiate) UNSUPPORTED(hipGraphLaunch) UNSUPPORTED(hipLaunchKernel) UNSUPPORTED(hipMallocAsync)
UNSUPPORTED(hipMemcpy) UNSUPPORTED(hipMemPoolGetAttribute) UNSUPPORTED(hipMemset) UNSUPPORTED(hipMemsetAsync)
UNSUPPORTED(hipModuleGetGlobal) UNSUPPORTED(hipModuleLoadData) UNSUPPORTED(hipDeviceEnablePeerAccess)

const char *hipGetErrorName(int status) {
  return status == OUT_OF_MEMORY ? "hipErrorOutOfMemory"
       : status == ILLEGAL_ADDRESS ? "hipErrorIllegalAddress" : "hipErrorInvalidValue";
}
const char *hipGetErrorString(int status) { return hipGetErrorName(status); }
int hipGetLastError(void) { return fault; }

int hipInit(unsigned flags) { ENTER; return OK; }
int hipGetDeviceCount(int *count) { *count = DEVICES; return OK; }
int hipDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int hipDeviceGetName(char *name, int size, int device) { snprintf(name, size, "stand-in %d", device); return OK; }
int hipDeviceGetUuid(char *uuid, int device) { memset(uuid, device + 1, 16); return OK; }
int hipDeviceGetPCIBusId(char *text, int size, int device) {
  return write_address(text, size, physical(device, "HIP_VISIBLE_DEVICES"));
}
int hipDeviceCanAccessPeer(int *can, int device, int peer) { *can = 0; return OK; }
// Every ability is there, and every limit is generous.
int hipDeviceGetAttribute(int *value, int attribute, int device) { *value = 1 << 16; return OK; }
int hipGetDeviceProperties(char *properties, int device) {
  memset(properties, 0, PROPERTIES_SIZE);
  strcpy(properties + ARCHITECTURE_NAME, device ? "gfx1030" : "gfx942:sramecc+:xnack-");  // the compiler refuses one
  return OK;
}

int hipDevicePrimaryCtxRetain(Context **context, int device) { ENTER; *context = &contexts[device]; return OK; }
int hipDevicePrimaryCtxRelease(int device) { ENTER; return OK; }
int hipSetDevice(int device) { ENTER; CURRENT = &contexts[device]; return OK; }
int hipCtxGetCurrent(Context **context) { ENTER; *context = CURRENT; return OK; }
int hipCtxSetCurrent(Context *context) { ENTER; CURRENT = context; return OK; }
int hipCtxPushCurrent(Context *context) { ENTER; return push_context(context); }
int hipCtxPopCurrent(Context **context) { ENTER; return pop_context(context); }

int hipMalloc(void **address, size_t size) { ENTER; return allocate_device(address, size); }
int hipMallocManaged(void **address, size_t size, unsigned flags) { ENTER; return allocate_host(address, size, 0); }
int hipMemPrefetchAsync(void *address, size_t size, int device, Stream *stream) { ENTER; return OK; }
int hipHostMalloc(void **address, size_t size, unsigned flags) { ENTER; return allocate_host(address, size, flags); }
int hipHostRegister(void *address, size_t size, unsigned flags) { ENTER; return add_block((uintptr_t)address, size, NULL, 1); }
int hipHostGetDevicePointer(void **address, void *host, unsigned flags) { ENTER; *address = host; return OK; }
int hipFree(void *address) { ENTER; return release(address); }
int hipHostFree(void *address) { ENTER; return release(address); }
int hipHostUnregister(void *address) { ENTER; return release(address); }

int hipMemPoolCreate(void **pool, const void *properties) { ENTER; return any_handle(pool); }
int hipMemPoolDestroy(void *pool) { ENTER; return OK; }
int hipMemPoolSetAttribute(void *pool, int attribute, void *value) { ENTER; return OK; }
int hipMemPoolTrimTo(void *pool, size_t size) { ENTER; return OK; }
int hipMallocFromPoolAsync(void **address, size_t size, void *pool, Stream *stream) { ENTER; return allocate_device(address, size); }
int hipFreeAsync(uintptr_t address, Stream *stream) { ENTER; return enqueue(stream, (Work){.kind = FREE, .target = address}); }

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) { ENTER; return create_stream(stream); }
int hipStreamDestroy(Stream *stream) { ENTER; return destroy_stream(stream); }
int hipStreamSynchronize(Stream *stream) { ENTER; return await_stream(named(stream)); }
int hipDeviceSynchronize(void) { ENTER; return await_device(); }
int hipStreamWaitEvent(Stream *stream, Event *event, unsigned flags) { ENTER; return follow_event(named(stream), event); }
int hipEventCreate(Event **event) { ENTER; return create_event(event); }
int hipEventCreateWithFlags(Event **event, unsigned flags) { ENTER; return create_event(event); }
int hipEventDestroy(Event *event) { ENTER; return destroy_event(event); }
int hipEventRecord(Event *event, Stream *stream) { ENTER; return record_event(event, stream); }
int hipEventQuery(Event *event) { ENTER; return await_event(event, 0); }
int hipEventSynchronize(Event *event) { ENTER; return await_event(event, 1); }

int hipMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, int kind, Stream *stream) { ENTER; return copy(to, from, size, stream); }
int hipMemcpyHtoDAsync(uintptr_t to, const void *from, size_t size, Stream *stream) { ENTER; return upload(to, from, size, stream); }
int hipMemsetD8Async(uintptr_t to, uint8_t value, size_t count, Stream *stream) { ENTER; return fill(to, value, 1, count, stream); }
int hipMemsetD16Async(uintptr_t to, uint16_t value, size_t count, Stream *stream) { ENTER; return fill(to, value, 2, count, stream); }
int hipMemsetD32Async(uintptr_t to, uint32_t value, size_t count, Stream *stream) { ENTER; return fill(to, value, 4, count, stream); }
int hipLaunchHostFunc(Stream *stream, void (*callback)(void *), void *data) { ENTER; return call_back(stream, callback, data); }

int hipModuleLoadDataEx(void **module, const void *image, unsigned count, void *options, void **values) { ENTER; return any_handle(module); }
int hipModuleUnload(void *module) { ENTER; return OK; }
int hipModuleGetFunction(void **function, void *module, const char *name) { ENTER; return any_handle(function); }
int hipFuncGetAttribute(int *value, int attribute, void *function) { ENTER; *value = 1024; return OK; }
int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                          unsigned depth_, unsigned shared, Stream *stream, void **arguments, void **extra) {
  ENTER;
  TRY(check_launch(x, y, z, width * height * depth_));
  return enqueue(stream, (Work){.kind = KERNEL});
}
