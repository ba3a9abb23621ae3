// A stand-in for libcuda.so.1: the part of the driver API that IREE uses. It executes kernels.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "gpu.h"
#include "modules.h"
#include "graphs.h"

#define IN_CONTEXT ENTER; REQUIRE(CURRENT, INVALID_CONTEXT, "this thread has no current context")
#define ON(stream) IN_CONTEXT; stream = named(stream); REQUIRE(CURRENT == stream->context, INVALID_CONTEXT, "the stream is another context's")
enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR, SHARED_BYTES_ON_REQUEST = 97 };  // of a device
enum { MOST_DYNAMIC_SHARED_BYTES = 8 };  // of a function

static int unsupported(void) { return broken(NOT_SUPPORTED, "an entry point", "the stand-in does not have it"); }

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  Dl_info self;
  dladdr((void *)unsupported, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  if (!*function) *function = (void *)unsupported;
  return OK;
}

int cuGetErrorName(int status, const char **name) {
  *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
        : status == INVALID_PTX ? "CUDA_ERROR_INVALID_PTX"
        : status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_INVALID_VALUE";
  return OK;
}
int cuGetErrorString(int status, const char **text) { return cuGetErrorName(status, text); }

int cuInit(unsigned flags) { ENTER; return OK; }
int cuDriverGetVersion(int *version) { *version = 12040; return OK; }
int cuDeviceGetCount(int *count) { *count = DEVICES; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "stand-in %d", device); return OK; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device + 1, 16); return OK; }
int cuDeviceGetPCIBusId(char *text, int size, int device) {
  return write_address(text, size, physical(device, "CUDA_VISIBLE_DEVICES"));
}
// Every ability is there, and every limit is generous.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int capability = getenv("STANDIN_CAPABILITY") ? atoi(getenv("STANDIN_CAPABILITY")) : 90;
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? capability / 10
         : attribute == COMPUTE_CAPABILITY_MINOR ? capability % 10
         : attribute == SHARED_BYTES_ON_REQUEST ? MOST_SHARED_BYTES : 1 << 16;
  return OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) { ENTER; *context = &contexts[device]; return OK; }
int cuDevicePrimaryCtxRelease(int device) { ENTER; return OK; }
int cuCtxGetCurrent(Context **context) { ENTER; *context = CURRENT; return OK; }
int cuCtxSetCurrent(Context *context) { ENTER; CURRENT = context; return OK; }
int cuCtxPushCurrent(Context *context) { ENTER; return push_context(context); }
int cuCtxPopCurrent(Context **context) { ENTER; return pop_context(context); }

int cuMemAlloc(void **address, size_t size) {
  IN_CONTEXT;
  REQUIRE(size, INVALID_VALUE, "the size is 0");
  return allocate_device(address, size);
}
int cuMemAllocManaged(void **address, size_t size, unsigned flags) { IN_CONTEXT; return allocate_host(address, size, 0); }
int cuMemPrefetchAsync(void *address, size_t size, int device, Stream *stream) { ON(stream); return OK; }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { IN_CONTEXT; return allocate_host(address, size, flags); }
int cuMemHostRegister(void *address, size_t size, unsigned flags) { IN_CONTEXT; return add_block((uintptr_t)address, size, NULL, 1); }
int cuMemHostGetDevicePointer(void **address, void *host, unsigned flags) { IN_CONTEXT; *address = host; return OK; }
int cuMemFree(void *address) { IN_CONTEXT; return release(address); }
int cuMemFreeHost(void *address) { IN_CONTEXT; return release(address); }
int cuMemHostUnregister(void *address) { IN_CONTEXT; return release(address); }

int cuMemPoolCreate(void **pool, const void *properties) { ENTER; return any_handle(pool); }
int cuMemPoolDestroy(void *pool) { ENTER; return OK; }
int cuMemPoolSetAttribute(void *pool, int attribute, void *value) { ENTER; return OK; }
int cuMemPoolTrimTo(void *pool, size_t size) { ENTER; return OK; }
int cuMemAllocFromPoolAsync(void **address, size_t size, void *pool, Stream *stream) { ON(stream); return allocate_device(address, size); }
int cuMemFreeAsync(uintptr_t address, Stream *stream) { ON(stream); return enqueue(stream, (Work){.kind = FREE, .target = address}); }

int cuStreamCreate(Stream **stream, unsigned flags) { IN_CONTEXT; return create_stream(stream); }
int cuStreamDestroy(Stream *stream) { ENTER; return destroy_stream(stream); }
int cuStreamSynchronize(Stream *stream) { ENTER; return await_stream(named(stream)); }
int cuCtxSynchronize(void) { IN_CONTEXT; return await_device(); }
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) { ON(stream); return follow_event(stream, event); }
int cuEventCreate(Event **event, unsigned flags) { IN_CONTEXT; return create_event(event); }
int cuEventDestroy(Event *event) { ENTER; return destroy_event(event); }
int cuEventRecord(Event *event, Stream *stream) { ON(stream); return record_event(event, stream); }
int cuEventQuery(Event *event) { ENTER; return await_event(event, 0); }
int cuEventSynchronize(Event *event) { ENTER; return await_event(event, 1); }

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, Stream *stream) { ON(stream); return copy(to, from, size, stream); }
int cuMemcpyHtoDAsync(uintptr_t to, const void *from, size_t size, Stream *stream) { ON(stream); return upload(to, from, size, stream); }
int cuMemsetD8Async(uintptr_t to, uint8_t value, size_t count, Stream *stream) { ON(stream); return fill(to, value, 1, count, stream); }
int cuMemsetD16Async(uintptr_t to, uint16_t value, size_t count, Stream *stream) { ON(stream); return fill(to, value, 2, count, stream); }
int cuMemsetD32Async(uintptr_t to, uint32_t value, size_t count, Stream *stream) { ON(stream); return fill(to, value, 4, count, stream); }
int cuLaunchHostFunc(Stream *stream, void (*callback)(void *), void *data) { ON(stream); return call_back(stream, callback, data); }

int cuModuleLoadDataEx(Module **module, const char *text, unsigned count, void *options, void **values) { IN_CONTEXT; return load_module(module, text); }
int cuModuleUnload(Module *module) { IN_CONTEXT; return unload_module(module); }
int cuModuleGetFunction(Function **function, Module *module, const char *name) { IN_CONTEXT; return find_function(function, module, name); }
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  IN_CONTEXT;
  return attribute == MOST_DYNAMIC_SHARED_BYTES ? allow_dynamic_bytes(function, value) : OK;
}
int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth_,
                   unsigned dynamic_bytes, Stream *stream, void **arguments, void **extra) {
  ON(stream);
  Work work;
  TRY(kernel_work(&work, function, (Triple){x, y, z}, (Triple){width, height, depth_}, dynamic_bytes, arguments));
  return enqueue(stream, work);
}

int cuGraphCreate(Graph **graph, unsigned flags) { ENTER; return (*graph = calloc(1, sizeof **graph)) ? OK : OUT_OF_MEMORY; }
int cuGraphDestroy(Graph *graph) { ENTER; return destroy_graph(graph); }
int cuGraphAddEmptyNode(Node **node, Graph *graph, Node **after, size_t count) { ENTER; return add_node(node, graph, after, count, (Work){NULL, NOTHING}); }
int cuGraphAddKernelNode(Node **node, Graph *graph, Node **after, size_t count, const KernelNode *kernel) {
  IN_CONTEXT;
  Work work;
  TRY(kernel_work(&work, kernel->function, kernel->grid, kernel->threads, kernel->dynamic_bytes, kernel->arguments));
  return add_node(node, graph, after, count, work);
}
int cuGraphAddMemcpyNode(Node **node, Graph *graph, Node **after, size_t count, const CopyNode *copy, Context *context) {
  ENTER;
  Work work;
  TRY(copy_node_work(&work, copy));
  return add_node(node, graph, after, count, work);
}
int cuGraphAddMemsetNode(Node **node, Graph *graph, Node **after, size_t count, const FillNode *fill, Context *context) {
  ENTER;
  Work work;
  TRY(fill_node_work(&work, fill));
  return add_node(node, graph, after, count, work);
}
int cuGraphInstantiate(Executable **executable, Graph *graph, Node **culprit, char *log, size_t size) { IN_CONTEXT; return instantiate(executable, graph); }
int cuGraphExecDestroy(Executable *executable) { ENTER; return destroy_executable(executable); }
int cuGraphLaunch(Executable *executable, Stream *stream) { ON(stream); return launch_graph(executable, stream); }
