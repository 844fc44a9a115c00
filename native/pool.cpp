#include "pool.h"

#include <time.h>

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace headrace {
namespace {

// Long enough to bridge the Python between two steps, short enough that an idle server uses no CPU.
constexpr int SPIN_MICROSECONDS = 1000;
constexpr auto SPIN_TIME = std::chrono::microseconds(SPIN_MICROSECONDS);
constexpr int SPINS_BETWEEN_YIELDS = 256;

#if defined(__x86_64__)
constexpr uint64_t FLUSH_BITS = 0x8040;  // MXCSR: flush to zero, denormals are zero
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t FLUSH_BITS = 1 << 24;  // FPCR.FZ
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t FLUSH_BITS = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Spins for a few microseconds, then offers the core to whoever else wants it, such as the HTTP thread.
template <class Condition>
bool spin_briefly(Condition met) {
  for (int spin = 0; spin < SPINS_BETWEEN_YIELDS; ++spin) {
    if (met()) return true;
    relax();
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

bool await_count(const uint64_t* count, uint64_t wanted, const uint64_t* failed) {
  const auto arrived = [&] { return __atomic_load_n(count, __ATOMIC_ACQUIRE) >= wanted; };
  if (arrived()) return true;
  // A long wait naps and does not block: a rank that uses no CPU at all is taken to have hung.
  for (const auto patient = std::chrono::steady_clock::now() + 4 * SPIN_TIME; !spin_briefly(arrived);) {
    if (__atomic_load_n(failed, __ATOMIC_RELAXED)) return false;
    if (std::chrono::steady_clock::now() > patient) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | FLUSH_BITS); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

Pool::Pool(int threads) : threads(threads), lanes_(new Lane[threads]) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int64_t count, Task task, const void* closure) {
  if (count <= 1 || threads == 1) {
    for (int64_t index = 0; index < count; ++index) task(closure, index, lanes_[0].scratch);
    return;
  }
  task_ = task;
  closure_ = closure;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = (count * thread + threads - 1) / threads;
    const uint64_t end = (count * (thread + 1) + threads - 1) / threads;
    lanes_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  const int64_t waiting_since = record ? now() : 0;
  while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (record) record[RECORD_THREADS] -= now() - waiting_since;
}

// The job is read only after a task of it has been claimed. It cannot end before that task is counted, so a
// thread that arrives late either finds nothing or joins the next job, and never sees half of each.
void Pool::drain(int thread) {
  for (int offset = 0; offset < threads && unfinished_.load(std::memory_order_relaxed) > 0; ++offset) {
    int64_t finished = 0, busy_since = 0;
    std::atomic<uint64_t>& lane = lanes_[(thread + offset) % threads].range;
    uint64_t range = lane.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      // The owner takes from the front and the others from the back, which leaves the owner's stream unbroken.
      const bool owner = offset == 0;
      const uint64_t rest = owner ? range + 1 : range - (uint64_t(1) << 32);
      if (!lane.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      if (thread && !finished && record) busy_since = now();
      task_(closure_, owner ? uint32_t(range) : rest >> 32, lanes_[thread].scratch);
      ++finished;
      range = lane.load(std::memory_order_relaxed);
    }
    if (busy_since) record[RECORD_THREADS + thread] += now() - busy_since;
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }
}

void Pool::await_job(uint64_t seen) {
  const auto arrived = [&] { return job_ != seen; };
  const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
  do {
    if (spin_briefly(arrived)) return;
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, arrived);
  --sleepers_;
}

void Pool::serve(int thread) {
  FlushDenormals flush;
  for (uint64_t seen = 0;;) {
    await_job(seen);
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace headrace
