// Mixture of experts (MoE): top-k routing, and the experts as two grouped matrix products.

// Chooses each row's top-k routed experts, with the lowest index winning a tie, and then appends the `shared` experts,
// which are stored after the routed ones. `Router` in ops/types.py has the rules.
void route(ThreadPool& thread_pool, Rows logits, const float* bias, int64_t shared, int64_t normalized, double scale,
           int64_t softmax, RowsOf<int32_t> chosen, Rows weights) {
  const int64_t experts = logits.width - softmax;
  const int64_t routed = chosen.width - shared;
  for_each(thread_pool, logits.count, experts * routed, [&](int64_t row, char* scratch) {
    Workspace arena = thread_scratch(scratch);
    float* scores = arena.allocate<float>(experts);
    float* choice_scores = arena.allocate<float>(experts);
    __builtin_memset(scores, 0, round_up(experts, LANES) * 4);
    __builtin_memcpy(scores, logits[row], experts * 4);
    for (int64_t e = 0; e < experts && !softmax; e += LANES) store(scores + e, sigmoid(load(scores + e)));
    // A NaN ranks last, but above the experts that are already chosen, so no expert is ever chosen twice.
    for (int64_t e = 0; e < experts; ++e) choice_scores[e] = max(scores[e] + bias[e], -1e30f);
    float total = 1e-20f;
    for (int64_t k = 0; k < routed; ++k) {
      int64_t best = 0;
      float best_score = -INF;
      for (int64_t e = 0; e < experts; ++e)
        if (choice_scores[e] > best_score) {
          best_score = choice_scores[e];
          best = e;
        }
      choice_scores[best] = -INF;
      chosen[row][k] = int32_t(best);
      const float weight = softmax ? exp(scores[best] - scores[chosen[row][0]]) : scores[best];
      weights[row][k] = weight;
      total += weight;
    }
    for (int64_t k = 0; k < routed; ++k)
      weights[row][k] = weights[row][k] / (normalized || softmax ? total : 1.0f) * float(scale);
    const float shared_weight = softmax ? sigmoid(logits[row][experts]) : 1.0f;
    for (int64_t k = 0; k < shared; ++k) {
      chosen[row][routed + k] = int32_t(experts + k);
      weights[row][routed + k] = shared_weight;
    }
  });
}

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
};

// The fused MoE kernel. `hidden` receives the SwiGLU activations, with a row for each (row, expert) pair.
void experts(ThreadPool& thread_pool, Rows x, RowsOf<int32_t> chosen, Rows weights, Matrix gate_up, Matrix down,
             double limit, Rows hidden, Rows out, Workspace workspace) {
  const ExpertAssignments assignments(chosen, weights, gate_up.groups, workspace);
  thread_pool.report_work(assignments.run_count);

  const PreparedActivations inputs = prepare_activations(thread_pool, x, gate_up, workspace);
  const int64_t panels = ceil_div(gate_up.strips, PANEL_STRIPS);
  const int64_t tasks = assignments.run_count * panels;
  run_tasks(thread_pool, tasks, [&](int64_t task, char* scratch) {
    const ExpertAssignments::ExpertRows run = assignments.runs[task / panels];
    const int64_t first_strip = task % panels * PANEL_STRIPS;
    Panel panel{run.expert, first_strip, min<int64_t>(PANEL_STRIPS, gate_up.strips - first_strip), nullptr, scratch};
    if (task + 1 < tasks)
      panel.next = gate_up.strip(assignments.runs[(task + 1) / panels].expert, (task + 1) % panels * PANEL_STRIPS);
    multiply(
        inputs, run.count, [&](int64_t i) { return assignments.rows[run.first + i]; }, gate_up, panel,
        [&](int64_t i, const float* values) { emit_swiglu(values, panel, limit, hidden[run.first + i]); });
  });

  // In the down projection, a task owns some output columns and visits the experts in order. So a row's experts are
  // added in the same order in any batch.
  const PreparedActivations activations = prepare_activations(thread_pool, hidden, down, workspace);
  // These tasks are long, so the panels are made narrow enough for each thread to get several.
  const int64_t strips = panel_strips(thread_pool, down.strips / 4, 1);
  run_tasks(thread_pool, ceil_div(down.strips, strips), [&](int64_t task, char* scratch) {
    const int64_t first_strip = task * strips;
    const int64_t width = min(strips, down.strips - first_strip) * STRIP;
    for (int64_t row = 0; row < out.count; ++row) __builtin_memset(out[row] + first_strip * STRIP, 0, width * 4);
    for (int64_t r = 0; r < assignments.run_count; ++r) {
      const ExpertAssignments::ExpertRows run = assignments.runs[r];
      const char* next = r + 1 < assignments.run_count
                             ? down.strip(assignments.runs[r + 1].expert, first_strip)
                             : down.strip(assignments.runs[0].expert, first_strip + width / STRIP);
      const Panel panel{run.expert, first_strip, width / STRIP, next, scratch};
      multiply(
          activations, run.count, [&](int64_t i) { return run.first + i; }, down, panel,
          [&](int64_t i, const float* values) {
            float* to = out[assignments.rows[run.first + i]] + first_strip * STRIP;
            const Floats weight = splat(assignments.weights[run.first + i]);
            for (int64_t c = 0; c < width; c += LANES) store(to + c, fma(load(values + c), weight, load(to + c)));
          });
    }
  });
}
