// The experts of a mixture of experts (MoE), as two grouped matrix products. They may be resident or come from disk.

// The experts of one layer, when they are streamed from disk. `ExpertStream` in ops/expert_stream.py has the protocol,
// and both functions call into Python. For resident experts, every field is null.
struct ExpertStream {
  char* const* addresses;  // For each expert, the address of its record, or NOT_ARRIVED or SKIPPED.
  // Each sets `*has_returned` unless it raises an exception, which can also strike before its first line.
  void (*call_begin)(bool* has_returned, const RowsOf<int32_t>* chosen, const RowsOf<int32_t>* predicted);
  void (*call_wait)(bool* has_returned, int64_t first_unfinished);

  // These two return false if the program must end.
  bool begin(ThreadPool& thread_pool, RowsOf<int32_t> chosen, RowsOf<int32_t> predicted) const {
    bool has_returned = false;
    call_begin(&has_returned, &chosen, &predicted);
    thread_pool.has_failed = !has_returned;
    return has_returned;
  }

  bool wait(ThreadPool& thread_pool, int64_t first_unfinished) const {
    const int64_t waiting_since = now();
    bool has_returned = false;
    call_wait(&has_returned, first_unfinished);
    thread_pool.report_wait(waiting_since);
    thread_pool.has_failed = !has_returned;
    return has_returned;
  }
};

// One layer's expert weights. Resident ones lie in two grouped matrices. A streamed expert lies in a record that has
// its gate_up matrix and then its down matrix, each laid out like a matrix with a single group. In a GGUF
// expert's record, the segments say where the matrices lie.
struct ExpertWeights {
  static constexpr intptr_t NOT_ARRIVED = 0;
  static constexpr intptr_t SKIPPED = 1;
  Matrix gate_up;
  Matrix down;
  char* const* addresses;

  bool has_arrived(int64_t expert) const { return !addresses || intptr_t(addresses[expert]) != NOT_ARRIVED; }
  bool is_skipped(int64_t expert) const { return addresses && intptr_t(addresses[expert]) == SKIPPED; }

  Matrix gate_up_of(int64_t expert) const {
    if (!addresses) return gate_up.group(expert);
    return gate_up.storage == GGUF ? gate_up.gguf_group(expert, addresses[expert])
                                   : gate_up.stored_at(addresses[expert]);
  }
  Matrix down_of(int64_t expert) const {
    if (!addresses) return down.group(expert);
    if (down.storage == GGUF) return down.gguf_group(expert, addresses[expert]);
    return down.stored_at(addresses[expert] + gate_up.group_bytes());
  }
};

// Every (row, expert) pair of a step, sorted by expert with a counting sort.
struct ExpertAssignments {
  // The range of `rows` and `weights` that belongs to one expert.
  struct ExpertRows {
    int32_t expert;
    int32_t first;
    int32_t count;
  };
  int32_t* rows;
  float* weights;
  ExpertRows* runs;  // There is one for each expert that at least one row chose.
  int64_t run_count = 0;

  ExpertAssignments(RowsOf<int32_t> chosen, Rows chosen_weights, int64_t experts, Workspace& workspace)
      : rows(workspace.allocate<int32_t>(chosen.count * chosen.width)),
        weights(workspace.allocate<float>(chosen.count * chosen.width)),
        runs(workspace.allocate<ExpertRows>(experts)) {
    int32_t* cursors = workspace.allocate<int32_t>(experts);
    __builtin_memset(cursors, 0, experts * 4);
    for (int64_t row = 0; row < chosen.count; ++row)
      for (int64_t k = 0; k < chosen.width; ++k) ++cursors[chosen[row][k]];
    for (int32_t expert = 0, first = 0; expert < experts; ++expert) {
      const int32_t count = cursors[expert];
      if (count) runs[run_count++] = {expert, first, count};
      cursors[expert] = first;
      first += count;
    }
    for (int64_t row = 0; row < chosen.count; ++row)
      for (int64_t k = 0; k < chosen.width; ++k) {
        const int32_t index = cursors[chosen[row][k]]++;
        rows[index] = int32_t(row);
        weights[index] = chosen_weights[row][k];
      }
  }

  // Returns the part of an expert's run whose rows are from `first_row` to before `end_row`.
  ExpertRows within(ExpertRows run, int64_t first_row, int64_t end_row) const {
    const auto first_from = [&](int64_t row) {
      int32_t low = run.first;
      for (int32_t high = run.first + run.count; low < high;) {
        const int32_t middle = (low + high) / 2;
        if (rows[middle] < row) low = middle + 1;
        else high = middle;
      }
      return low;
    };
    const int32_t first = first_from(first_row);
    return {run.expert, first, first_from(end_row) - first};
  }
};

using ExpertRows = ExpertAssignments::ExpertRows;

// Runs the gate and up projections of these experts, and writes SwiGLU of them to the experts' rows of `hidden`.
void expert_gate_ups(ThreadPool& thread_pool, const PreparedActivations& inputs, const ExpertAssignments& assignments,
                     const ExpertRows* runs, int64_t run_count, const ExpertWeights& weights, float limit,
                     Rows hidden) {
  const int64_t strips = weights.gate_up.strips;
  const int64_t panels = ceil_div(strips, PANEL_STRIPS);
  const int64_t tasks = run_count * panels;
  run_tasks(thread_pool, tasks, [&](int64_t task, char* scratch) {
    const ExpertRows run = runs[task / panels];
    const int64_t first_strip = task % panels * PANEL_STRIPS;
    Panel panel{0, first_strip, min<int64_t>(PANEL_STRIPS, strips - first_strip), {}, scratch};
    if (is_followed_in_range(thread_pool, task, tasks))
      panel.next =
          weights.gate_up_of(runs[(task + 1) / panels].expert).strip_start(0, (task + 1) % panels * PANEL_STRIPS);
    multiply(
        inputs, run.count, [&](int64_t i) { return assignments.rows[run.first + i]; }, weights.gate_up_of(run.expert),
        panel, [&](int64_t i, const float* values) { emit_swiglu(values, panel, limit, hidden[run.first + i]); });
  });
}

// How the down projections are divided into tasks: by panels of output columns, and by slices of the step's rows.
struct DownTasks {
  int64_t strips = PANEL_STRIPS;
  int64_t slices = 1;

  // `rows` is the number that an expert has on average. With too few panels for the threads, a prefill is better off
  // slicing its rows, since narrow tiles are slow. A decode step has no rows to slice.
  DownTasks(const ThreadPool& thread_pool, int64_t total_strips, int64_t rows) {
    if (ceil_div(total_strips, PANEL_STRIPS) >= tasks_wanted(thread_pool)) return;
    int64_t best_time = INT64_MAX;
    for (int64_t count = 1; count <= max<int64_t>(1, min<int64_t>(rows / TILE_ROWS, thread_pool.threads)); ++count) {
      const int64_t slice_rows = ceil_div(rows, count);
      const int64_t width = panel_strips(thread_pool, count, total_strips, slice_rows, 1);
      const int64_t time = estimated_time(thread_pool, count * ceil_div(total_strips, width), slice_rows, width);
      if (time >= best_time) continue;
      best_time = time;
      strips = width;
      slices = count;
    }
  }
};

// Runs the down projections of these experts, which are in ascending order, and adds the weighted results to `out`.
// With `clears_out`, it starts from zero. A task owns some columns of some rows of `out` and visits the experts in
// order, so a row's experts are added in the same order in any batch.
void add_expert_downs(ThreadPool& thread_pool, Rows hidden, const ExpertAssignments& assignments,
                      const ExpertRows* runs, int64_t run_count, const ExpertWeights& weights, bool clears_out,
                      Rows out, Workspace workspace) {
  const int64_t first_pair = run_count ? runs[0].first : 0;
  const int64_t end_pair = run_count ? runs[run_count - 1].first + runs[run_count - 1].count : 0;
  const Rows own_hidden{hidden[first_pair], end_pair - first_pair, hidden.width, hidden.stride};
  const PreparedActivations activations = prepare_activations(thread_pool, own_hidden, weights.down, workspace);
  const int64_t total_strips = weights.down.strips;
  const DownTasks division(thread_pool, total_strips, ceil_div(own_hidden.count, max<int64_t>(1, run_count)));
  const int64_t tasks = ceil_div(total_strips, division.strips) * division.slices;
  run_tasks(thread_pool, tasks, [&](int64_t task, char* scratch) {
    // The slices of one panel are neighbouring tasks, so that their threads share its weights in one L3 cache.
    const int64_t first_strip = task / division.slices * division.strips;
    const int64_t width = min(division.strips, total_strips - first_strip) * STRIP;
    const int64_t slice = task % division.slices;
    const int64_t first_row = out.count * slice / division.slices;
    const int64_t end_row = out.count * (slice + 1) / division.slices;
    const bool prefetches_next_task = division.slices == 1 && is_followed_in_range(thread_pool, task, tasks);
    for (int64_t row = first_row; clears_out && row < end_row; ++row)
      __builtin_memset(out[row] + first_strip * STRIP, 0, width * 4);
    for (int64_t r = 0; r < run_count; ++r) {
      const ExpertRows run = division.slices == 1 ? runs[r] : assignments.within(runs[r], first_row, end_row);
      if (run.count == 0) continue;
      Panel panel{0, first_strip, width / STRIP, {}, scratch};
      if (r + 1 < run_count) panel.next = weights.down_of(runs[r + 1].expert).strip_start(0, first_strip);
      else if (prefetches_next_task)
        panel.next = weights.down_of(runs[0].expert).strip_start(0, first_strip + panel.strips);
      multiply(
          activations, run.count, [&](int64_t i) { return run.first - first_pair + i; }, weights.down_of(run.expert),
          panel,
          [&](int64_t i, const float* values) {
            float* to = out[assignments.rows[run.first + i]] + first_strip * STRIP;
            const Floats weight = splat(assignments.weights[run.first + i]);
            for (int64_t c = 0; c < width; c += LANES) store(to + c, fma(load(values + c), weight, load(to + c)));
          });
    }
  });
}

// An expert's rows are cut for gate and up tasks no more often than this. ops/native/ops.py counts on that.
constexpr int64_t MIN_GATE_UP_ROWS = 64;

// Returns the most rows that a gate and up task may have. A shared expert has all of a step's rows, many times as many
// as the others, and its tasks would otherwise keep most threads waiting at the end.
INLINE int64_t max_gate_up_rows(const ThreadPool& thread_pool, int64_t pairs, const Matrix& gate_up) {
  const int64_t rows_in_all_tasks = pairs * ceil_div(gate_up.strips, PANEL_STRIPS);
  return max(MIN_GATE_UP_ROWS, rows_in_all_tasks / (8 * tasks_wanted(thread_pool)));
}

// The fused MoE kernel. `hidden` receives the SwiGLU activations, with a row for each (row, expert) pair. `predicted`
// has the experts that the next layer will probably choose, and is only passed on to the stream.
//
// It works in rounds. A round runs the gate and up projections of the experts that have arrived since the last one, in
// any order. It then runs down projections only as far as the first expert that is still missing, so the sums do not
// depend on when an expert arrived. Resident experts have all arrived, and take one round.
void experts(ThreadPool& thread_pool, Rows x, RowsOf<int32_t> chosen, Rows chosen_weights, RowsOf<int32_t> predicted,
             Matrix gate_up, Matrix down, ExpertStream stream, double limit, Rows hidden, Rows out,
             Workspace workspace) {
  if (stream.addresses && !stream.begin(thread_pool, chosen, predicted)) return;
  const ExpertWeights weights{gate_up, down, stream.addresses};
  const ExpertAssignments assignments(chosen, chosen_weights, gate_up.groups, workspace);
  const int64_t run_count = assignments.run_count;
  thread_pool.report_work(run_count);
  const PreparedActivations inputs = prepare_activations(thread_pool, x, gate_up, workspace);
  const int64_t task_rows = max_gate_up_rows(thread_pool, hidden.count, gate_up);
  ExpertRows* round = workspace.allocate<ExpertRows>(run_count + hidden.count / task_rows);
  bool* is_started = workspace.allocate<bool>(run_count);
  __builtin_memset(is_started, 0, run_count);

  for (int64_t num_finished = 0; num_finished < run_count;) {
    if (stream.addresses && !stream.wait(thread_pool, assignments.runs[num_finished].expert)) return;
    int64_t count = 0;
    for (int64_t r = num_finished; r < run_count; ++r) {
      const ExpertRows run = assignments.runs[r];
      if (is_started[r] || !weights.has_arrived(run.expert)) continue;
      is_started[r] = true;
      if (weights.is_skipped(run.expert)) continue;
      for (int64_t first = 0; first < run.count; first += task_rows)
        round[count++] = {run.expert, int32_t(run.first + first), int32_t(min(task_rows, run.count - first))};
    }
    expert_gate_ups(thread_pool, inputs, assignments, round, count, weights, limit, hidden);

    if (!is_started[num_finished]) continue;
    const bool clears_out = num_finished == 0;
    for (count = 0; num_finished < run_count && is_started[num_finished]; ++num_finished)
      if (!weights.is_skipped(assignments.runs[num_finished].expert)) round[count++] = assignments.runs[num_finished];
    add_expert_downs(thread_pool, hidden, assignments, round, count, weights, clears_out, out, workspace);
  }
  if (stream.addresses) stream.wait(thread_pool, gate_up.groups);
}
