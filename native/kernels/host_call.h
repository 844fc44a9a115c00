// Calls Python in the middle of a program, for weights that lie on disk. ops/native/callbacks.py makes the functions.

// The function sets `*has_returned` unless it raises an exception, which ends the program.
using HostFunction = void (*)(bool* has_returned, const Rows* in, const Rows* out);

void call_host(ThreadPool& thread_pool, HostFunction function, Rows in, Rows out) {
  bool has_returned = false;
  function(&has_returned, &in, &out);
  thread_pool.has_failed = !has_returned;
}
