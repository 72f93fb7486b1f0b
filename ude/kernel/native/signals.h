// Lets a signal reach running kernels. Python's own handlers wait until a compiled call returns.
//
// Ctrl-C ends any long kernel, unless the user has given it a handler of their own. Inside a
// *block*, which is `interruptible()`, SIGINT and SIGTERM both do, whatever their handlers, and no
// other kernel starts until the block is left.

// `signals` only grows, so a kernel that saw it move can never pass for one that finished.
static int signals, signals_handled, blocks;
static bool (*ctrl_c_is_usual)();
static void (*chained[NSIG])(int);
static int hooks[NSIG];
static pthread_mutex_t hooking = PTHREAD_MUTEX_INITIALIZER;

// Puts `ours` in place of a signal's plain handler, if `replaces` says so. All else stays as it is.
template <class Test> static void exchange(int number, void (*ours)(int), Test replaces) {
#ifdef _WIN32
  if (replaces(signal(number, SIG_GET))) signal(number, ours);
#else
  struct sigaction now;
  if (sigaction(number, nullptr, &now) || now.sa_flags & SA_SIGINFO || !replaces(now.sa_handler)) return;
  now.sa_handler = ours;
  sigaction(number, &now, nullptr);
#endif
}

static void count_signal(int number) {
  __atomic_add_fetch(&signals, 1, __ATOMIC_SEQ_CST);
  chained[number](number);
}

// Counts a signal before its present handler gets it.
static void hook(int number) {
  pthread_mutex_lock(&hooking);
  ++hooks[number];
  exchange(number, count_signal, [number](void (*handler)(int)) {
    const bool handled = handler != SIG_DFL && handler != SIG_IGN && handler != count_signal;
    if (handled) chained[number] = handler;
    return handled;
  });
  pthread_mutex_unlock(&hooking);
}

static void unhook(int number) {
  pthread_mutex_lock(&hooking);
  if (!--hooks[number]) exchange(number, chained[number], [](void (*handler)(int)) { return handler == count_signal; });
  pthread_mutex_unlock(&hooking);
}

static void enter_block() {
  if (!__atomic_fetch_add(&blocks, 1, __ATOMIC_SEQ_CST)) signals_handled = signals;
  hook(SIGINT), hook(SIGTERM);
}

static void leave_block() {
  unhook(SIGINT), unhook(SIGTERM);
  __atomic_store_n(&signals_handled, __atomic_load_n(&signals, __ATOMIC_SEQ_CST), __ATOMIC_SEQ_CST);
  __atomic_sub_fetch(&blocks, 1, __ATOMIC_SEQ_CST);
}

// Whether the signal that has come ends kernels. Python is asked once for each.
static bool heed() {
  static i64 verdict = -1;  // twice the count of signals, plus the answer
  const i64 count = __atomic_load_n(&signals, __ATOMIC_SEQ_CST);
  i64 known = __atomic_load_n(&verdict, __ATOMIC_SEQ_CST);
  while (known < 2 * count) {
    const auto ask = __atomic_load_n(&ctrl_c_is_usual, __ATOMIC_ACQUIRE);
    const i64 answer = 2 * count + (__atomic_load_n(&blocks, __ATOMIC_SEQ_CST) || !ask || ask());
    if (__atomic_compare_exchange_n(&verdict, &known, answer, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) known = answer;
  }
  return known & 1;
}
