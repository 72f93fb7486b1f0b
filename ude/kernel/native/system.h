// What differs between operating systems. On Windows, MinGW provides POSIX's threads.

#include <pthread.h>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// The bytes of stack that a thread which is not ours can spare.
#ifdef __linux__
constexpr long long SPARE_STACK = 1 << 20;
#else
constexpr long long SPARE_STACK = 1 << 18;
#endif

inline bool start_thread(pthread_t& thread, long long stack, void* (*function)(void*), void* argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack);
  const int error = pthread_create(&thread, &attributes, function, argument);
  pthread_attr_destroy(&attributes);
  return !error;
}
