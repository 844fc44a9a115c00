// Runs kernel calls that arrive on standard input, so that a build which Python cannot load can be tested: one for
// another CPU, or one under a sanitizer. Without arguments it lists the instruction sets of the CPU instead.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "library.h"

static void receive(void* to, size_t bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

static std::vector<int64_t> receive_list() {
  int64_t count;
  receive(&count, 8);
  std::vector<int64_t> list(count);
  receive(list.data(), 8 * count);
  return list;
}

int main(int count, char** arguments) {
  if (count == 1) {
    for (int index = 0; const char* name = headrace_instruction_set(index); ++index) std::puts(name);
    return 0;
  }
  headrace::Runtime* runtime = headrace_open(arguments[1], std::atoi(arguments[2]));
  if (!runtime) return 1;
  for (;;) {
    // Region 0 is the workspace, which does not travel. A pointer arrives as an offset into its region.
    std::vector<int64_t> program = receive_list();
    const std::vector<int64_t> region_of = receive_list(), sizes = receive_list();
    std::vector<std::vector<char>> regions(sizes.begin(), sizes.end());
    for (size_t r = 1; r < regions.size(); ++r) receive(regions[r].data(), sizes[r]);
    for (size_t word = 0; word < program.size(); ++word)
      if (region_of[word] >= 0) program[word] += reinterpret_cast<int64_t>(regions[region_of[word]].data());
    std::vector<int64_t> records(3 + std::atoi(arguments[2]));  // so that the sanitizers see the timing too
    headrace_run(runtime, program.data(), program.size(), records.data());
    for (size_t r = 1; r < regions.size(); ++r)
      if (sizes[r]) std::fwrite(regions[r].data(), 1, sizes[r], stdout);
    std::fflush(stdout);
  }
}
