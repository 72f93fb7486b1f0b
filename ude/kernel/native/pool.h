// A persistent pool of threads that all call one function.

#include <signal.h>

typedef int (*CpuKernel)(const Launch*);

class Pool {
 public:
  i64 limit = 1;  // threads, the caller included

  // Returns nonzero if any call did. The caller works too, and waits only for threads that
  // joined in, so a short job does not pay for a thread that is slow to wake.
  int run(CpuKernel function, const Launch& given) {
    const i64 helpers = (given.workers < limit ? given.workers : limit) - 1;
    if (helpers < 1 || pthread_mutex_trylock(&in_use)) return function(&given);
    pthread_mutex_lock(&lock);
    while (threads < helpers && spawn()) ++threads;
    kernel = function, launch = &given, seats = helpers, failed = 0;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&wake);
    int result = function(&given);
    pthread_mutex_lock(&lock);
    seats = 0;
    pthread_mutex_unlock(&lock);
    // The others are usually about to finish, and sleeping would take longer.
    for (int i = 0; i < 200000 && __atomic_load_n(&working, __ATOMIC_RELAXED); ++i) {}
    pthread_mutex_lock(&lock);
    while (working) pthread_cond_wait(&done, &lock);
    result |= failed;
    pthread_mutex_unlock(&lock);
    pthread_mutex_unlock(&in_use);
    return result;
  }

 private:
  bool spawn() {
    pthread_t thread;
    return start_thread(thread, 16 << 20, serve, this) && !pthread_detach(thread);
  }

  static void* serve(void* self) {
    Pool& pool = *static_cast<Pool*>(self);
#ifndef _WIN32
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
#endif
    pthread_mutex_lock(&pool.lock);
    while (true) {
      while (!pool.seats) pthread_cond_wait(&pool.wake, &pool.lock);
      --pool.seats;
      __atomic_add_fetch(&pool.working, 1, __ATOMIC_RELAXED);
      pthread_mutex_unlock(&pool.lock);
      const int result = pool.kernel(pool.launch);
      pthread_mutex_lock(&pool.lock);
      pool.failed |= result;
      pool.seats = 0;  // a kernel returns when no work is left to take
      if (!__atomic_sub_fetch(&pool.working, 1, __ATOMIC_RELAXED)) pthread_cond_signal(&pool.done);
    }
  }

  pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER, done = PTHREAD_COND_INITIALIZER;
  CpuKernel kernel = nullptr;
  const Launch* launch = nullptr;
  i64 threads = 0, seats = 0, working = 0;
  int failed = 0;
};
