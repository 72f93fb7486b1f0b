// Lets a signal reach running kernels. Python's own handlers wait until a compiled call returns.

// `signals` only grows, so a kernel that saw it move can never pass for one that finished.
static int signals, signals_handled;
static struct sigaction chained[NSIG];

static void count_signal(int number) {
  __atomic_add_fetch(&signals, 1, __ATOMIC_SEQ_CST);
  chained[number].sa_handler(number);
}

// Counts a signal before its present handler gets it. Returns whether that was set up just now.
static bool hook(int number) {
  struct sigaction now;
  sigaction(number, nullptr, &now);
  const auto handler = now.sa_handler;
  if (now.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN || handler == count_signal) return false;
  chained[number] = now;
  now.sa_handler = count_signal;
  return !sigaction(number, &now, nullptr);
}

static void unhook(int number) {
  struct sigaction now;
  sigaction(number, nullptr, &now);
  if (now.sa_handler == count_signal) sigaction(number, &chained[number], nullptr);
}
