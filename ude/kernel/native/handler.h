// The XLA handlers that launch every kernel. They know kernels only by name, which is a digest of
// their content, and ask Python for one that they have not met. The CUDA driver is loaded at run time, so no toolkit is needed.

#ifdef __linux__
#include <dlfcn.h>
#endif
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

namespace {

// Gives a kernel's CPU function or CUDA image, or null and a message.
typedef void* (*Resolver)(i64 name, char* message, i64 size);
Resolver resolver;
Pool pool;

struct Failure {
  char text[2048] = "";
  bool say(const char* what, const char* detail = "") {
    snprintf(text, sizeof text, "%s%s", what, detail);
    return false;
  }
};

// The kernels that are ready. Entries are never moved, so reading takes no lock.
class Registry {
  struct Entry {
    i64 name;
    void* kernel;
    Entry* next;
  };
  static constexpr unsigned BUCKETS = 4096;
  Entry* buckets[BUCKETS] = {};

 public:
  void* find(i64 name) {
    Entry* entry = __atomic_load_n(&buckets[unsigned(name) % BUCKETS], __ATOMIC_ACQUIRE);
    while (entry && entry->name != name) entry = entry->next;
    return entry ? entry->kernel : nullptr;
  }

  void add(i64 name, void* kernel) {
    Entry **head = &buckets[unsigned(name) % BUCKETS], *entry = (Entry*)malloc(sizeof(Entry));
    if (!entry) return;
    *entry = {name, kernel, __atomic_load_n(head, __ATOMIC_ACQUIRE)};
    while (!__atomic_compare_exchange_n(head, &entry->next, entry, false, __ATOMIC_RELEASE, __ATOMIC_ACQUIRE)) {}
  }
} registry;

struct Cpu {
  static constexpr bool WAITS = false;
  int flags[MOST_TIERS];

  bool open(XLA_FFI_CallFrame*, Failure&) { return true; }
  void* load(void* function, Failure&) { return function; }
  int* wanted(Failure&) { return flags; }
  bool wait(Failure&) { return true; }

  bool run(void* kernel, Launch& launch, Failure& failure) {
    launch.counters = (i64*)calloc(launch.groups + 1, sizeof(i64));
    if (launch.workers > pool.limit) launch.workers = pool.limit;
    // Hooking Ctrl-C takes system calls, which a small solve would feel.
    const bool hooks = double(launch.groups) * launch.members * launch.max_steps > 1e7;
    if (hooks) hook(SIGINT);
    const bool ran = launch.counters && !pool.run((CpuKernel)kernel, launch);
    if (hooks) unhook(SIGINT);
    free(launch.counters);
    return ran || failure.say("A fused kernel ran out of memory.");
  }
};

struct Cuda {
  static constexpr bool WAITS = true;  // Reading the tiers that are wanted costs a wait.
  void* stream = nullptr;

  static void* symbol(const char* name) {
#ifdef __linux__
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver ? dlsym(driver, name) : nullptr;
#else
    return nullptr;  // JAX has CUDA on Linux alone.
#endif
  }

  template <class... Args> static bool call(void* function, Failure& failure, Args... args) {
    if (!function) return failure.say("Fused kernels need a CUDA driver of version 12 or later.");
    const int code = ((int (*)(Args...))function)(args...);
    if (!code) return true;
    const char* text = "unknown error";
    ((int (*)(int, const char**))symbol("cuGetErrorString"))(code, &text);
    return failure.say("CUDA refused a fused kernel: ", text ? text : "unknown error");
  }

  // Two threads may both look a function up. A guarded static would need the C++ library.
  static void* symbol(const char* name, void*& known) {
    void* found = __atomic_load_n(&known, __ATOMIC_ACQUIRE);
    if (!found) __atomic_store_n(&known, found = symbol(name), __ATOMIC_RELEASE);
    return found;
  }
#define DRIVER(name, ...) call(({ static void* known; symbol(#name, known); }), failure, __VA_ARGS__)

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

  int* wanted(Failure& failure) {
    static thread_local int* flag = nullptr;
    constexpr unsigned portable_and_mapped = 3;
    if (!flag && !DRIVER(cuMemHostAlloc, &flag, MOST_TIERS * sizeof(int), portable_and_mapped)) flag = nullptr;
    return flag;
  }

  bool wait(Failure& failure) { return DRIVER(cuStreamSynchronize, stream); }

  bool run(void* kernel, Launch& launch, Failure& failure) {
    void* params[] = {&launch};
    // Small blocks spread a small ensemble evenly, and large ones are quicker to start.
    const unsigned size = launch.block ? launch.block : launch.workers < 16384 ? BLOCK / 2 : BLOCK;
    const unsigned blocks = launch.block ? launch.workers : (launch.workers * 32 + size - 1) / size;
    const unsigned shared = launch.shared;
    if (shared > 47 * 1024) {  // More than a kernel gets without asking.
      constexpr int most_dynamic_shared_memory = 8;
      int device;
      if (!DRIVER(cuCtxGetDevice, &device)) return false;
      if (!DRIVER(cuKernelSetAttribute, most_dynamic_shared_memory, int(shared), kernel, device)) return false;
    }
    return DRIVER(cuLaunchKernel, kernel, blocks, 1u, 1u, size, 1u, 1u, shared, stream, params, (void**)nullptr);
  }
};

template <class Device> bool launch_kernel(Device& device, Launch& launch, Failure& failure) {
  void* kernel = registry.find(launch.kernel);
  if (!kernel) {
    const Resolver ask = __atomic_load_n(&resolver, __ATOMIC_ACQUIRE);
    if (!ask) return failure.say("Python is shutting down.");
    void* built = ask(launch.kernel, failure.text, sizeof failure.text);
    if (!built || !(kernel = device.load(built, failure))) return false;
    registry.add(launch.kernel, kernel);
  }
  launch.signals = &signals, launch.heed = heed;
  launch.signals_before = __atomic_load_n(blocks ? &signals_handled : &signals, __ATOMIC_SEQ_CST);
  const auto calm = [&] {
    return __atomic_load_n(&signals, __ATOMIC_SEQ_CST) == launch.signals_before || !heed() ||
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
  // The one attribute holds the settings, and then the tiers.
  const XLA_FFI_Array& given = *static_cast<XLA_FFI_Array*>(frame->attrs.attrs[0]);
  const i64 rest = given.size * sizeof(i64) - sizeof(Settings);
  launch.tiers = rest / i64(sizeof(Tier));
  if (launch.tiers < 1 || launch.tiers > MOST_TIERS || rest % sizeof(Tier) || frame->args.size + frame->rets.size > TABLES) {
    return failure.say("A fused kernel was called by another version of ude.");
  }
  const Settings* settings = static_cast<const Settings*>(given.data);
  const Tier* tiers = reinterpret_cast<const Tier*>(settings + 1);
  static_cast<Settings&>(launch) = *settings;
  Table* table = launch.table;
  for (i64 i = 0; i < frame->args.size; ++i) *table++ = to_table(*(XLA_FFI_Buffer*)frame->args.args[i]);
  for (i64 i = 0; i < frame->rets.size; ++i) *table++ = to_table(*(XLA_FFI_Buffer*)frame->rets.rets[i]);

  Device device;
  if (!device.open(frame, failure)) return false;
  // A later tier's kernel is compiled only once a trajectory needs it. A GPU that has them all
  // launches them all, which is quicker than waiting to see.
  bool looks = !Device::WAITS;
  for (i64 i = 1; i < launch.tiers; ++i) looks |= !registry.find(tiers[i].kernel);
  if (looks) {
    if (!(launch.wanted = device.wanted(failure))) return false;
    memset(launch.wanted, 0, MOST_TIERS * sizeof(int));
  }
  for (; launch.tier < launch.tiers; ++launch.tier) {
    if (launch.tier && looks && !launch.wanted[launch.tier]) continue;
    static_cast<Tier&>(launch) = tiers[launch.tier];
    if (!launch_kernel(device, launch, failure) || (looks && !device.wait(failure))) return false;
  }
  return true;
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

EXPORT void ude_configure(Resolver ask, bool (*is_usual)(), i64 threads) {
  pool.limit = threads;
  __atomic_store_n(&ctrl_c_is_usual, is_usual, __ATOMIC_RELEASE);
  __atomic_store_n(&resolver, ask, __ATOMIC_RELEASE);
}
EXPORT void ude_enter_block() { enter_block(); }
EXPORT void ude_leave_block() { leave_block(); }
EXPORT XLA_FFI_Error* ude_cpu(XLA_FFI_CallFrame* frame) { return handle<Cpu>(frame); }
EXPORT XLA_FFI_Error* ude_cuda(XLA_FFI_CallFrame* frame) { return handle<Cuda>(frame); }
