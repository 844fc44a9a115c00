// The library's C interface, which headrace/ops/native/library.py calls.
#pragma once

#include <cstdint>

#define HEADRACE_EXPORT extern "C" __attribute__((visibility("default")))

namespace headrace {
struct Runtime;
}

// The instruction sets that this CPU can run, best first; null past the last.
HEADRACE_EXPORT const char* headrace_instruction_set(int index);

// The name and argument size of the kernel with this opcode; null past the last.
HEADRACE_EXPORT const char* headrace_kernel(int opcode, int64_t* words);

// Starts a pool. Null if the CPU lacks the instruction set or the system refuses the threads.
HEADRACE_EXPORT headrace::Runtime* headrace_open(const char* instruction_set, int threads);
HEADRACE_EXPORT void headrace_close(headrace::Runtime* runtime);

// Runs a program: an opcode and that kernel's arguments, again and again for `words` words.
// Unless `records` is null, it is zeros, and gets a record for each kernel: its start and end on CLOCK_MONOTONIC, the
// work that it reported, and then the time that each thread was busy in it. Times are in nanoseconds.
HEADRACE_EXPORT void headrace_run(headrace::Runtime* runtime, const int64_t* program, int64_t words, int64_t* records);

// Returns the time at which it woke. A Python caller that reads the clock afterwards learns its wait for the GIL.
HEADRACE_EXPORT int64_t headrace_sleep(int64_t nanoseconds);
