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
HEADRACE_EXPORT void headrace_run(headrace::Runtime* runtime, const int64_t* program, int64_t words);
