// The work-stealing thread pool that every kernel runs on.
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

// The columns of a kernel's timing record, which library.h describes.
enum RecordField { RECORD_START, RECORD_END, RECORD_WORK, RECORD_WAIT, RECORD_THREADS };

// Returns the time on CLOCK_MONOTONIC, in nanoseconds.
int64_t now();

// Waits until another process has raised `counter` to at least `wanted`. Returns false if `failed` is set first.
bool wait_for_counter(const uint64_t* counter, uint64_t wanted, const uint64_t* failed);

// A job is one call of `run`, and consists of numbered tasks. Each thread starts on its own contiguous range of them,
// so that it reads adjacent weights, and then steals what is left of the other threads' ranges. A job waits for its
// tasks and never for a thread, so a thread that the system has descheduled holds up only the task that it is running.
class ThreadPool {
 public:
  // `scratch` points to THREAD_SCRATCH_BYTES bytes that belong to the thread that runs the task.
  using Task = void (*)(const void* closure, int64_t index, char* scratch);

  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Runs tasks 0 to count - 1, and returns when all are done. The calling thread works too. Calls must not overlap.
  void run(int64_t count, Task task, const void* closure);

  const int threads;

  // This points to the current kernel's timing record while a program is timed, and is null otherwise. It changes with
  // every kernel, so it shares a cache line only with `task_` and `closure_`, which change as often.
  alignas(128) int64_t* record = nullptr;
  bool has_failed = false;  // A kernel sets this to end the program.

  // A kernel whose work depends on its data calls this to tell the profiler how many units of work it did.
  void report_work(int64_t units) {
    if (record) record[RECORD_WORK] = units;
  }

  // A kernel calls this to tell the profiler that it has been waiting for the disk since this time.
  void report_wait(int64_t since) {
    if (!record) return;
    const int64_t waited = now() - since;
    record[RECORD_WAIT] += waited;
    record[RECORD_THREADS] -= waited;
  }

 private:
  struct alignas(128) ThreadState {
    // The thread's queue of unclaimed tasks. The low 32 bits hold the next task, and the high 32 bits hold the end.
    std::atomic<uint64_t> range{0};
    alignas(128) char scratch[THREAD_SCRATCH_BYTES];
  };

  void worker_loop(int thread);
  void wait_for_job(uint64_t last_job);
  void run_unclaimed_tasks(int thread);
  void stop();

  Task task_ = nullptr;
  const void* closure_ = nullptr;
  alignas(128) std::unique_ptr<ThreadState[]> thread_states_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> job_number_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Flushes denormals to zero on this thread for as long as it lives. Decaying recurrent states are full of denormals,
// and arithmetic on them is slow. Every thread that runs tasks must do the same, or results would depend on which
// thread ran a task.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_;
};

}  // namespace headrace
