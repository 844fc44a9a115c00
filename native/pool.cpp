// The thread pool's implementation. pool.h describes how it divides the work.
#include "pool.h"

#include <time.h>

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace headrace {
namespace {

// An idle thread spins for this long before it sleeps. That is long enough to bridge the Python code between two steps,
// and short enough that an idle server uses no CPU.
constexpr int SPIN_MICROSECONDS = 1000;
constexpr auto SPIN_TIME = std::chrono::microseconds(SPIN_MICROSECONDS);
constexpr int SPINS_BETWEEN_YIELDS = 256;

#if defined(__x86_64__)
constexpr uint64_t FLUSH_BITS = 0x8040;  // These are MXCSR's flush-to-zero and denormals-are-zero bits.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
void cpu_relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t FLUSH_BITS = 1 << 24;  // This is FPCR's flush-to-zero bit.
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void cpu_relax() { asm volatile("yield"); }
#else
constexpr uint64_t FLUSH_BITS = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void cpu_relax() {}
#endif

// Spins for a few microseconds, and returns true as soon as the condition is met. Otherwise it yields the core to any
// other thread that wants it, such as the HTTP server's, and returns false.
template <class Condition>
bool spin_briefly(Condition is_met) {
  for (int spin = 0; spin < SPINS_BETWEEN_YIELDS; ++spin) {
    if (is_met()) return true;
    cpu_relax();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return int64_t(time.tv_sec) * 1000000000 + time.tv_nsec;
}

bool wait_for_counter(const uint64_t* counter, uint64_t wanted, const uint64_t* failed) {
  const auto arrived = [&] { return __atomic_load_n(counter, __ATOMIC_ACQUIRE) >= wanted; };
  if (arrived()) return true;
  // A long wait polls between short sleeps and never blocks, because a rank that uses no CPU at all is taken to have
  // hung.
  const auto spin_deadline = std::chrono::steady_clock::now() + 4 * SPIN_TIME;
  while (!spin_briefly(arrived)) {
    if (__atomic_load_n(failed, __ATOMIC_RELAXED)) return false;
    if (std::chrono::steady_clock::now() > spin_deadline) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | FLUSH_BITS); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

ThreadPool::ThreadPool(int threads) : threads(threads), thread_states_(new ThreadState[threads]) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::worker_loop, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++job_number_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, Task task, const void* closure) {
  if (count <= 1 || threads == 1) {
    for (int64_t index = 0; index < count; ++index) task(closure, index, thread_states_[0].scratch);
    return;
  }
  task_ = task;
  closure_ = closure;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = (count * thread + threads - 1) / threads;
    const uint64_t end = (count * (thread + 1) + threads - 1) / threads;
    thread_states_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++job_number_;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  run_unclaimed_tasks(0);
  const int64_t waiting_since = record ? now() : 0;
  while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (record) record[RECORD_THREADS] -= now() - waiting_since;
}

// Runs the tasks in this thread's own queue, and then steals from the other threads' queues.
//
// A thread reads `task_` and `closure_` only after it has claimed a task, and the job cannot end before that task is
// counted as finished. So a thread that arrives late either finds nothing or joins the next job. It never mixes the
// two.
void ThreadPool::run_unclaimed_tasks(int thread) {
  for (int offset = 0; offset < threads && unfinished_.load(std::memory_order_relaxed) > 0; ++offset) {
    int64_t finished = 0;
    int64_t busy_since = 0;
    std::atomic<uint64_t>& queue = thread_states_[(thread + offset) % threads].range;
    uint64_t range = queue.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      // The owner takes tasks from the front and thieves from the back, so the owner keeps reading adjacent memory.
      const bool is_owner = offset == 0;
      const uint64_t remaining = is_owner ? range + 1 : range - (uint64_t(1) << 32);
      if (!queue.compare_exchange_weak(range, remaining, std::memory_order_acquire, std::memory_order_relaxed))
        continue;
      if (thread && !finished && record) busy_since = now();
      task_(closure_, is_owner ? uint32_t(range) : remaining >> 32, thread_states_[thread].scratch);
      ++finished;
      range = queue.load(std::memory_order_relaxed);
    }
    if (busy_since) record[RECORD_THREADS + thread] += now() - busy_since;
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }
}

void ThreadPool::wait_for_job(uint64_t last_job) {
  const auto arrived = [&] { return job_number_ != last_job; };
  const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
  do {
    if (spin_briefly(arrived)) return;
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, arrived);
  --sleepers_;
}

void ThreadPool::worker_loop(int thread) {
  FlushDenormals flush;
  for (uint64_t last_job = 0;;) {
    wait_for_job(last_job);
    last_job = job_number_;
    if (stopping_) return;
    run_unclaimed_tasks(thread);
  }
}

}  // namespace headrace
