// What each instruction set's build of the kernels hands to the library.
#pragma once

#include <cstdint>

#include "pool.h"

namespace headrace {

struct Kernel {
  const char* name;  // null ends a table
  int64_t words;     // the size of its arguments, in 8-byte words
  void (*run)(Pool& pool, const int64_t* arguments);
};

// The tables list the same kernels in the same order.
extern const Kernel portable_kernels[], avx2_kernels[], avx512_kernels[], avx512_vnni_kernels[], avx512_bf16_kernels[],
    neon_kernels[];

}  // namespace headrace
