// How a matrix product is divided among threads: by panels of output channels, and by slices of rows.

// The weights that one task multiplies: up to PANEL_STRIPS consecutive strips of one group.
struct Panel {
  int64_t group;
  int64_t first_strip;
  int64_t strips;
  StripStart next;  // The weights that this thread will probably need next, to be prefetched. Its data may be null.
  char* scratch;    // The scratch memory of the thread that runs the task.
};

// Estimates how long the busiest thread takes over `tasks` equal tasks, each of which multiplies `rows` rows by a panel
// of `strips` strips. The unit is the product of one row and one strip.
INLINE int64_t estimated_time(const ThreadPool& thread_pool, int64_t tasks, int64_t rows, int64_t strips) {
  constexpr int64_t STRIP_COST = 8;  // Reading a strip from memory takes as long as multiplying it by this many rows.
  constexpr int64_t ROW_COST = 2;    // A panel of any width reads each row, and writes its results.
  return ceil_div(tasks, thread_pool.threads) * (rows * strips + STRIP_COST * strips + ROW_COST * rows);
}

// Returns the strips in a panel, for a product of `rows` rows that has `groups` times `strips` strips to divide. Full
// panels are the most efficient, so they are narrowed, as far as `min_strips`, only if too few would leave threads
// idle.
INLINE int64_t panel_strips(const ThreadPool& thread_pool, int64_t groups, int64_t strips, int64_t rows,
                            int64_t min_strips) {
  if (groups * ceil_div(strips, PANEL_STRIPS) >= tasks_wanted(thread_pool)) return PANEL_STRIPS;
  const auto time = [&](int64_t width) {
    return estimated_time(thread_pool, groups * ceil_div(strips, width), rows, min(width, strips));
  };
  int64_t best = PANEL_STRIPS;
  for (int64_t width = PANEL_STRIPS / 2; width >= min_strips; width /= 2)
    if (time(width) < time(best)) best = width;
  return best;
}

// Calls body(panel, first_row, rows) in parallel, so that the calls cover every output of the product once.
template <class Body>
void for_each_panel(ThreadPool& thread_pool, int64_t rows, const Matrix& matrix, int64_t min_strips, const Body& body) {
  const int64_t max_slices = ceil_div(rows, 4 * TILE_ROWS);
  const int64_t strips = panel_strips(thread_pool, matrix.groups * max_slices, matrix.strips,
                                      min<int64_t>(rows, 4 * TILE_ROWS), min_strips);
  const int64_t panels = ceil_div(matrix.strips, strips);
  const int64_t all_panels = matrix.groups * panels;
  // The rows are cut into slices that fit the L2 cache, or into smaller ones if there are too few panels for the
  // threads.
  const int64_t cached_slices = ceil_div(rows * matrix.columns * bytes_of(matrix.precision), 512 << 10);
  const int64_t slices =
      min(max_slices, max(min(cached_slices, ceil_div(rows, 256)), ceil_div(tasks_wanted(thread_pool), all_panels)));
  run_tasks(thread_pool, slices * all_panels, [&](int64_t task, char* scratch) {
    const int64_t slice = task / all_panels;
    const int64_t index = task % all_panels;
    const int64_t first_strip = index % panels * strips;
    Panel panel{index / panels, first_strip, min(strips, matrix.strips - first_strip), {}, scratch};
    if (index + 1 < all_panels && is_followed_in_range(thread_pool, task, slices * all_panels))
      panel.next = matrix.strip_start((index + 1) / panels, (index + 1) % panels * strips);
    const int64_t first_row = rows * slice / slices;
    body(panel, first_row, rows * (slice + 1) / slices - first_row);
  });
}
