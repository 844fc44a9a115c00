// The library's C interface, which headrace/ops/native/library.py calls.
#pragma once

#include <cstdint>

#define HEADRACE_EXPORT extern "C" __attribute__((visibility("default")))

namespace headrace {
struct Runtime;
}

// Returns the name of an instruction set that this CPU can run. Index 0 is the best, and past the last it returns null.
HEADRACE_EXPORT const char* headrace_instruction_set(int index);

// Returns the name of the kernel with this opcode, or null past the last. Sets `words` to the size of its arguments.
HEADRACE_EXPORT const char* headrace_kernel(int opcode, int64_t* words);

// Starts a thread pool. Returns null if the CPU lacks the instruction set or the system refuses the threads. `places`
// has two numbers for each thread, its group and its NUMA node, which `ThreadPlace` in pool.h describes. If it is null,
// the pool is simulated.
HEADRACE_EXPORT headrace::Runtime* headrace_open(const char* instruction_set, int threads, const int32_t* places);
HEADRACE_EXPORT void headrace_close(headrace::Runtime* runtime);

// Lets one of the pool's threads, from 1 on, run only on these CPUs. Returns false if the system refuses.
HEADRACE_EXPORT bool headrace_pin(headrace::Runtime* runtime, int thread, const int32_t* cpus, int count);

// Returns a simulated pool's log of the last program that it ran, and sets `words` to its size. See task_log.h.
HEADRACE_EXPORT const int64_t* headrace_task_log(headrace::Runtime* runtime, int64_t* words);

// Runs a program of `words` 8-byte words. A program is a list of calls, each an opcode followed by its kernel's
// arguments. It returns false if it ended early, because a kernel's call into Python raised an exception.
//
// To time the kernels, pass a zeroed `records`; otherwise pass null. Each call gets one record: its start and end on
// CLOCK_MONOTONIC, the work that it reported, how long it waited for the disk, and then how long each thread was busy
// in it. Times are in nanoseconds.
HEADRACE_EXPORT bool headrace_run(headrace::Runtime* runtime, const int64_t* program, int64_t words, int64_t* records);

// While `*flag` is not zero, programs skip every kernel but the collectives, and so compute garbage quickly. Ranks that
// share the flag need not agree on when to stop: a rank can receive garbage only through a collective, and sees the
// flag before its next kernel.
HEADRACE_EXPORT void headrace_set_interrupt_flag(headrace::Runtime* runtime, const uint8_t* flag);

// Reads `row_bytes` at each of `count` offsets, each in the open file beside it, into `out`. Returns 0 or an errno.
HEADRACE_EXPORT int headrace_read_rows(const int32_t* files, const int64_t* offsets, int64_t count, int64_t row_bytes,
                                       char* out);

// Sleeps, and returns the time at which it woke. By reading the clock afterwards, a Python caller learns how long it
// waited for the GIL.
HEADRACE_EXPORT int64_t headrace_sleep(int64_t nanoseconds);
