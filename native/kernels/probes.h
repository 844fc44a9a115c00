// Microbenchmarks of the machine's memory bandwidth and peak arithmetic. They give the roofline that `headrace trace`
// compares the ops with.

// A core keeps more reads in flight when it reads several sequential streams than when it reads one.
constexpr int PROBE_STREAMS = 4;
constexpr int64_t PROBE_TASK_BYTES = 128 << 10;

// Each task reads its own piece of `data` `passes` times. One pass measures main memory, and many measure the L2 cache.
void probe_reading(ThreadPool& thread_pool, const char* data, int64_t bytes, int64_t passes) {
  run_tasks(thread_pool, ceil_div(bytes, PROBE_TASK_BYTES), [&](int64_t task, char* scratch) {
    const char* piece = data + task * PROBE_TASK_BYTES;
    const int64_t stream = min(PROBE_TASK_BYTES, bytes - task * PROBE_TASK_BYTES) / (PROBE_STREAMS * LINE) * LINE;
    Words sums[PROBE_STREAMS] = {};
    for (int64_t pass = 0; pass < passes; ++pass)
      for (int64_t at = 0; at < stream; at += LINE)
#pragma GCC unroll 4
        for (int s = 0; s < PROBE_STREAMS; ++s) {
          if (passes == 1) __builtin_prefetch(piece + PROBE_TASK_BYTES + s * stream + at, 0, 2);
          for (int i = 0; i < LINE; i += LANES * 4) sums[s] += load<Words>(piece + s * stream + at + i);
        }
    store(scratch, sums);
  });
}

// Multiplies full tiles whose operands stay in the L1 cache, so that only the multipliers limit the speed.
void probe_arithmetic(ThreadPool& thread_pool, Format format, int64_t repeats) {
  constexpr int64_t LINES = 64;
  constexpr int64_t STRIPS_BYTES = TILE_STRIPS * LINES * LINE;
  constexpr int64_t ROW_BYTES = 8 * LINES;
  const int64_t tasks = 4 * tasks_wanted(thread_pool);
  thread_pool.report_work(2 * tasks * repeats * TILE_ROWS * TILE_STRIPS * STRIP * LINES * 4 / bytes_of(format));
  run_tasks(thread_pool, tasks, [&](int64_t, char* scratch) {
    Workspace arena = thread_scratch(scratch);
    char* operands = arena.allocate<char>(STRIPS_BYTES + TILE_ROWS * ROW_BYTES);
    __builtin_memset(operands, 0x3c, STRIPS_BYTES + TILE_ROWS * ROW_BYTES);  // 0x3c is a small number in every format.
    const char* rows[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; ++r) rows[r] = operands + STRIPS_BYTES + r * ROW_BYTES;
    float* out = arena.allocate<float>(TILE_ROWS * PANEL);
    const auto run = [&](auto dot) {
      for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        multiply_panel<decltype(dot)>({rows, dot.STEP_BYTES, operands, LINES * LINE, LINES, out, nullptr, 0}, TILE_ROWS,
                                      TILE_STRIPS);
        asm volatile("" : : : "memory");
      }
    };
    if (format == INT8) run(Int8Dot());
    else if (format == BFLOAT16) run(Bf16Dot());
    else run(FloatDot());
  });
}
