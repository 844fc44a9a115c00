// The one thread pool that every kernel runs on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

constexpr int64_t THREAD_SCRATCH_BYTES = 2 << 20;

enum RecordField { RECORD_START, RECORD_END, RECORD_WORK, RECORD_THREADS };

// CLOCK_MONOTONIC, in nanoseconds.
int64_t now();

// Waits until another process has raised `count` to `wanted`. False if `failed` is set first.
bool await_count(const uint64_t* count, uint64_t wanted, const uint64_t* failed);

// Each thread starts on its own contiguous run of tasks, so that it streams through adjacent weights, and then
// takes what is left of the others'. A job waits for its tasks and never for a thread: one that the system has
// descheduled holds up nothing but the task it is in.
class Pool {
 public:
  // `scratch` is THREAD_SCRATCH_BYTES that belong to the thread running the task.
  using Task = void (*)(const void* closure, int64_t index, char* scratch);

  explicit Pool(int threads);
  ~Pool();

  // Runs tasks 0 to count - 1, on the calling thread too. One caller at a time.
  void run(int64_t count, Task task, const void* closure);

  const int threads;

  // While a program is timed: the current kernel's record, whose layout is in library.h. Otherwise null.
  // It changes with every kernel, so it shares a cache line only with the job, which does too.
  alignas(128) int64_t* record = nullptr;

  // For a kernel whose work depends on its data: how many units it turned out to be.
  void report_work(int64_t units) {
    if (record) record[RECORD_WORK] = units;
  }

 private:
  struct alignas(128) Lane {
    std::atomic<uint64_t> range{0};  // the end in the high half, the next task in the low half
    alignas(128) char scratch[THREAD_SCRATCH_BYTES];
  };

  void serve(int thread);
  void await_job(uint64_t seen);
  void drain(int thread);
  void stop();

  Task task_ = nullptr;
  const void* closure_ = nullptr;
  alignas(128) std::unique_ptr<Lane[]> lanes_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Flushes denormals to zero while it lives. Decaying states are full of them, and they are slow. Every thread
// that runs tasks must agree on this, or results would depend on which of them took a task.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_;
};

}  // namespace headrace
