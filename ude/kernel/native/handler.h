// The XLA handlers that launch every kernel. They know kernels only by id, and ask Python for one
// that they have not met. The CUDA driver is loaded at run time, so no toolkit is needed.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// Gives a kernel's CPU function or CUDA image, or null and a message.
typedef void* (*Resolver)(i64 id, char* message, i64 size);
Resolver resolver;
Pool pool;
bool stiffness_seen;

struct Failure {
  char text[2048] = "";
  bool say(const char* what, const char* detail = "") {
    snprintf(text, sizeof text, "%s%s", what, detail);
    return false;
  }
};

// The kernels that are ready, by id. Pages are never moved, so reading takes no lock.
class Registry {
  static constexpr i64 PAGE = 1024;
  void** pages[4096] = {};
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

 public:
  void* find(i64 id) {
    if (id < 0 || id >= 4096 * PAGE) return nullptr;
    void** page = __atomic_load_n(&pages[id / PAGE], __ATOMIC_ACQUIRE);
    return page ? __atomic_load_n(&page[id % PAGE], __ATOMIC_ACQUIRE) : nullptr;
  }

  void add(i64 id, void* kernel) {
    pthread_mutex_lock(&lock);
    if (id < 4096 * PAGE) {
      void**& page = pages[id / PAGE];
      if (!page) __atomic_store_n(&page, (void**)calloc(PAGE, sizeof(void*)), __ATOMIC_RELEASE);
      if (page) __atomic_store_n(&page[id % PAGE], kernel, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&lock);
  }
} registry;

struct Cpu {
  int flag = 0;

  bool open(XLA_FFI_CallFrame*, Failure&) { return true; }
  void* load(void* function, Failure&) { return function; }
  int* left_over(Failure&) { return &flag; }
  bool wait(Failure&) { return true; }

  bool run(void* kernel, Launch& launch, Failure& failure) {
    launch.counters = (i64*)calloc(launch.groups + 1, sizeof(i64));
    if (launch.workers > pool.limit) launch.workers = pool.limit;
    const bool ran = launch.counters && !pool.run((CpuKernel)kernel, launch);
    free(launch.counters);
    return ran || failure.say("A fused kernel ran out of memory.");
  }
};

struct Cuda {
  void* stream = nullptr;

  static void* symbol(const char* name) {
    static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, name) : nullptr;
  }

  template <class... Args> static bool call(void* function, Failure& failure, Args... args) {
    if (!function) return failure.say("Fused kernels need a CUDA driver of version 12 or later.");
    const int code = ((int (*)(Args...))function)(args...);
    if (!code) return true;
    const char* text = "unknown error";
    ((int (*)(int, const char**))symbol("cuGetErrorString"))(code, &text);
    return failure.say("CUDA refused a fused kernel: ", text ? text : "unknown error");
  }
#define DRIVER(name, ...) call(({ static void* found = symbol(#name); found; }), failure, __VA_ARGS__)

  bool open(XLA_FFI_CallFrame* frame, Failure& failure) {
    XLA_FFI_Stream_Get_Args args = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
    if (frame->api->XLA_FFI_Stream_Get(&args)) return failure.say("XLA gave no CUDA stream.");
    stream = args.stream;
    return true;
  }

  // A library, unlike a module, serves every device and context.
  void* load(void* image, Failure& failure) {
    void *library, *kernel, *none = nullptr;
    const bool loaded = DRIVER(cuLibraryLoadData, &library, image, none, none, 0u, none, none, 0u) &&
                        DRIVER(cuLibraryGetKernel, &kernel, library, "ude_kernel");
    return loaded ? kernel : nullptr;
  }

  int* left_over(Failure& failure) {
    static thread_local int* flag = nullptr;
    constexpr unsigned portable_and_mapped = 3;
    if (!flag && !DRIVER(cuMemHostAlloc, &flag, sizeof(int), portable_and_mapped)) flag = nullptr;
    return flag;
  }

  bool wait(Failure& failure) { return DRIVER(cuStreamSynchronize, stream); }

  bool run(void* kernel, Launch& launch, Failure& failure) {
    void* params[] = {&launch};
    // Small blocks spread a small ensemble evenly, and large ones are quicker to start.
    const unsigned size = launch.workers < 16384 ? BLOCK / 2 : BLOCK;
    const unsigned blocks = (launch.workers * 32 + size - 1) / size;
    return DRIVER(cuLaunchKernel, kernel, blocks, 1u, 1u, size, 1u, 1u, 0u, stream, params, (void**)nullptr);
  }
};

template <class Device> bool launch_kernel(Device& device, i64 id, Launch& launch, Failure& failure) {
  void* kernel = registry.find(id);
  if (!kernel) {
    const Resolver ask = __atomic_load_n(&resolver, __ATOMIC_ACQUIRE);
    if (!ask) return failure.say("Python is shutting down.");
    void* built = ask(id, failure.text, sizeof failure.text);
    if (!built || !(kernel = device.load(built, failure))) return false;
    registry.add(id, kernel);
  }
  launch.signals = &signals;
  launch.signals_before = __atomic_load_n(&signals_handled, __ATOMIC_SEQ_CST);
  const auto calm = [&] {
    return __atomic_load_n(&signals, __ATOMIC_SEQ_CST) == launch.signals_before ||
           failure.say("A signal ended a fused solve.");
  };
  return calm() && device.run(kernel, launch, failure) && calm();
}

Table to_table(const XLA_FFI_Buffer& buffer) {
  i64 size = 1;
  for (i64 axis = 2; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  const i64 groups = buffer.dims[0], members = buffer.dims[1];
  return {size ? buffer.data : nullptr, groups > 1 ? members * size : 0, members > 1 ? size : 0};
}

template <class Device> bool execute(XLA_FFI_CallFrame* frame, Failure& failure) {
  Launch launch = {};
  const XLA_FFI_Array& settings = *static_cast<XLA_FFI_Array*>(frame->attrs.attrs[0]);
  if (settings.size * sizeof(i64) != sizeof(Settings) || frame->args.size + frame->rets.size > TABLES) {
    return failure.say("A fused kernel was called by another version of ude.");
  }
  memcpy(static_cast<Settings*>(&launch), settings.data, sizeof(Settings));
  Table* table = launch.table;
  for (i64 i = 0; i < frame->args.size; ++i) *table++ = to_table(*(XLA_FFI_Buffer*)frame->args.args[i]);
  for (i64 i = 0; i < frame->rets.size; ++i) *table++ = to_table(*(XLA_FFI_Buffer*)frame->rets.rets[i]);

  Device device;
  if (!device.open(frame, failure)) return false;
  // The stiff kernel is compiled only once a trajectory needs it. Until then, look for that need;
  // a derivative can have it only if a solve has had it.
  const bool ready = launch.stiff_kernel && registry.find(launch.stiff_kernel);
  const bool look = launch.stiff_kernel && !ready &&
                    (!launch.derivative || __atomic_load_n(&stiffness_seen, __ATOMIC_RELAXED));
  if (look) {
    if (!(launch.left_over = device.left_over(failure))) return false;
    *launch.left_over = 0;
  }
  if (!launch_kernel(device, launch.kernel, launch, failure)) return false;
  if (look && !device.wait(failure)) return false;
  if (!ready && !(look && *launch.left_over)) return true;
  __atomic_store_n(&stiffness_seen, true, __ATOMIC_RELAXED);
  launch.pass = 1, launch.left_over = nullptr;
  return launch_kernel(device, launch.stiff_kernel, launch, failure);
}

template <class Device> XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata.traits = 0;
    metadata.state_type_id = {0};
    return nullptr;
  }
  Failure failure;
  if (execute<Device>(frame, failure)) return nullptr;
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, failure.text,
                                    XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&args);
}

}  // namespace

EXPORT void ude_configure(Resolver ask, i64 threads) {
  pool.limit = threads;
  __atomic_store_n(&resolver, ask, __ATOMIC_RELEASE);
}
EXPORT int ude_hook(int number) { return hook(number); }
EXPORT void ude_unhook(int number) { unhook(number); }
EXPORT void ude_go_on() {
  __atomic_store_n(&signals_handled, __atomic_load_n(&signals, __ATOMIC_SEQ_CST), __ATOMIC_SEQ_CST);
}
EXPORT XLA_FFI_Error* ude_cpu(XLA_FFI_CallFrame* frame) { return handle<Cpu>(frame); }
EXPORT XLA_FFI_Error* ude_cuda(XLA_FFI_CallFrame* frame) { return handle<Cuda>(frame); }
