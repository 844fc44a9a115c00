// Chooses an instruction set and runs programs of kernel calls. Unlike the kernels, this file is compiled for the
// baseline CPU, so it runs everywhere.
#include "library.h"

#include <cstring>

#include "registry.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace headrace {
namespace {

struct InstructionSet {
  const char* name;
  const Kernel* kernels;
};

#if defined(__x86_64__)
// Not every compiler's __builtin_cpu_supports knows these three, so they are read from CPUID.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

bool may_use_amx() {
#ifdef __linux__
  unsigned eax, ebx, ecx, edx;
  constexpr unsigned TILE_AND_INT8 = 3 << 24;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & TILE_AND_INT8) != TILE_AND_INT8) return false;
  // Linux kills a process that uses the tile registers without having asked for them.
  constexpr int REQUEST_XCOMP_PERMISSION = 0x1023;
  constexpr int TILE_DATA = 18;
  return syscall(SYS_arch_prctl, REQUEST_XCOMP_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16 && may_use_amx()) sets.push_back({"avx512_amx", avx512_amx_kernels});
  if (bf16) sets.push_back({"avx512_bf16", avx512_bf16_kernels});
  if (vnni) sets.push_back({"avx512_vnni", avx512_vnni_kernels});
  if (avx512) sets.push_back({"avx512", avx512_kernels});
  if (avx2 && has_avx_vnni()) sets.push_back({"avx2_vnni", avx2_vnni_kernels});
  if (avx2) sets.push_back({"avx2", avx2_kernels});
#elif defined(__aarch64__) && defined(__linux__)
  const bool neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (neon && getauxval(AT_HWCAP2) & HWCAP2_I8MM) sets.push_back({"neon_i8mm", neon_i8mm_kernels});
  if (neon) sets.push_back({"neon", neon_kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back({"neon", neon_kernels});
#endif
  sets.push_back({"portable", portable_kernels});
  return sets;
}

}  // namespace

struct Runtime {
  Runtime(const Kernel* kernels, int threads, const int32_t* places)
      : kernels(kernels), thread_pool(threads, reinterpret_cast<const ThreadPlace*>(places)) {}

  const Kernel* kernels;
  ThreadPool thread_pool;
  std::mutex running;
  const uint8_t* interrupt_flag = nullptr;

  bool is_interrupted() const { return interrupt_flag && __atomic_load_n(interrupt_flag, __ATOMIC_ACQUIRE); }
};

}  // namespace headrace

using namespace headrace;

const char* headrace_instruction_set(int index) {
  const std::vector<InstructionSet> sets = detect();
  return size_t(index) < sets.size() ? sets[index].name : nullptr;
}

const char* headrace_kernel(int opcode, int64_t* words) {
  *words = portable_kernels[opcode].words;
  return portable_kernels[opcode].name;
}

Runtime* headrace_open(const char* instruction_set, int threads, const int32_t* places) {
  try {
    for (const InstructionSet& set : detect())
      if (std::strcmp(set.name, instruction_set) == 0) return new Runtime(set.kernels, threads, places);
  } catch (const std::exception&) {
    // An exception cannot cross into Python, so the failure is reported as null.
  }
  return nullptr;
}

void headrace_close(Runtime* runtime) { delete runtime; }

bool headrace_pin(Runtime* runtime, int thread, const int32_t* cpus, int count) {
  return runtime->thread_pool.pin(thread, cpus, count);
}

const int64_t* headrace_task_log(Runtime* runtime, int64_t* words) {
  const std::vector<int64_t>& entries = runtime->thread_pool.log->entries;
  *words = int64_t(entries.size());
  return entries.data();
}

bool headrace_run(Runtime* runtime, const int64_t* program, int64_t words, int64_t* records) {
  std::lock_guard<std::mutex> lock(runtime->running);
  FlushDenormals flush;
  ThreadPool& thread_pool = runtime->thread_pool;
  thread_pool.record = records;
  thread_pool.has_failed = false;
  int64_t time = records ? now() : 0;
  TaskLog* const log = thread_pool.log.get();
  if (log) log->restart();
  for (const int64_t* end = program + words; program < end;) {
    if (log) log->add(TaskLog::KERNEL, *program);
    const Kernel& kernel = runtime->kernels[*program++];
    if (kernel.is_collective || !runtime->is_interrupted()) kernel.run(thread_pool, program);
    if (thread_pool.has_failed) return false;
    program += kernel.words;
    if (log) log->end_interval(TaskLog::SERIAL);
    if (!records) continue;
    // The calling thread counts as busy for the whole kernel. ThreadPool::run has already subtracted its waits.
    thread_pool.record[RECORD_START] = time;
    time = now();
    thread_pool.record[RECORD_END] = time;
    thread_pool.record[RECORD_THREADS] += thread_pool.record[RECORD_END] - thread_pool.record[RECORD_START];
    thread_pool.record += RECORD_THREADS + thread_pool.threads;
  }
  return true;
}

void headrace_set_interrupt_flag(Runtime* runtime, const uint8_t* flag) { runtime->interrupt_flag = flag; }

int64_t headrace_sleep(int64_t nanoseconds) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds));
  return now();
}
