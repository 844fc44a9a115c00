cmake_minimum_required(VERSION 3.20)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The compiler must not fuse a multiply and an add by itself. It could choose differently for two tile shapes, and
# results would then depend on the batch.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

add_library(headrace SHARED native/library.cpp native/pool.cpp native/read_rows.cpp)
target_link_libraries(headrace PRIVATE Threads::Threads)
set_target_properties(headrace PROPERTIES SUFFIX .so)

set(ONLY "" CACHE STRING "Build only this instruction set. The library is then fit only for this machine")
set(UNOPTIMIZED "" CACHE STRING "Instruction sets to compile quickly, for tests, with no optimisation or inlining")

# Compiles kernels.cpp once more, with these compiler flags, into a table named NAME_kernels. If ONLY leaves this
# instruction set out, its table is an alias of the one that is built.
function(add_instruction_set name family)
  if(ONLY AND NOT name STREQUAL ONLY)
    target_compile_definitions(headrace PRIVATE ${name}_kernels=${ONLY}_kernels)
    return()
  endif()
  add_library(${name} OBJECT native/kernels.cpp)
  target_compile_definitions(${name} PRIVATE ISA_${family} KERNEL_TABLE=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  if(name IN_LIST UNOPTIMIZED)
    target_compile_options(${name} PRIVATE -O0)
    target_compile_definitions(${name} PRIVATE always_inline=)
  endif()
  target_link_libraries(headrace PRIVATE ${name})
endfunction()

add_instruction_set(portable PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2_vnni AVX2 -mavx2 -mfma -mf16c -mavxvnni)
  add_instruction_set(avx512 AVX512 ${avx512_flags})
  add_instruction_set(avx512_vnni AVX512 ${avx512_flags} -mavx512vnni)
  add_instruction_set(avx512_bf16 AVX512 ${avx512_flags} -mavx512vnni -mavx512bf16)
  add_instruction_set(avx512_amx AVX512 ${avx512_flags} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon NEON -march=armv8.2-a+dotprod)
  add_instruction_set(neon_i8mm NEON -march=armv8.2-a+dotprod+i8mm)
endif()

install(TARGETS headrace LIBRARY DESTINATION headrace/ops/native)
