// Routing, and the experts as two grouped products.

// Chooses the best experts, the earliest on a tie, and then the `shared` ones that follow the routed ones. `Router` in
// ops/types.py has the rules.
void route(Pool& pool, Rows logits, const float* bias, int64_t shared, int64_t normalized, double scale,
           int64_t softmax, RowsOf<int32_t> chosen, Rows weights) {
  const int64_t experts = logits.width - softmax, routed = chosen.width - shared;
  for_each(pool, logits.count, experts * routed, [&](int64_t row, char* scratch) {
    Workspace space = thread_scratch(scratch);
    float *scores = space.take<float>(experts), *ranks = space.take<float>(experts);
    __builtin_memset(scores, 0, round_up(experts, LANES) * 4);
    __builtin_memcpy(scores, logits[row], experts * 4);
    for (int64_t e = 0; e < experts && !softmax; e += LANES) store(scores + e, sigmoid(load(scores + e)));
    // A NaN ranks last but above those already taken, so that no expert is ever chosen twice.
    for (int64_t e = 0; e < experts; ++e) ranks[e] = max(scores[e] + bias[e], -1e30f);
    float total = 1e-20f;
    for (int64_t k = 0; k < routed; ++k) {
      int64_t best = 0;
      float top = -INF;
      for (int64_t e = 0; e < experts; ++e)
        if (ranks[e] > top) top = ranks[e], best = e;
      ranks[best] = -INF;
      chosen[row][k] = int32_t(best);
      total += weights[row][k] = softmax ? exp(scores[best] - scores[chosen[row][0]]) : scores[best];
    }
    for (int64_t k = 0; k < routed; ++k)
      weights[row][k] = weights[row][k] / (normalized || softmax ? total : 1.0f) * float(scale);
    const float opening = softmax ? sigmoid(logits[row][experts]) : 1.0f;
    for (int64_t k = 0; k < shared; ++k)
      chosen[row][routed + k] = int32_t(experts + k), weights[row][routed + k] = opening;
  });
}

// Every (row, expert) pair of a step, sorted by expert.
struct Assignments {
  struct Run {
    int32_t expert, first, count;
  };
  int32_t* rows;
  float* weights;
  Run* runs;  // of the experts that have any
  int64_t run_count = 0;

  Assignments(RowsOf<int32_t> chosen, Rows chosen_weights, int64_t experts, Workspace& workspace)
      : rows(workspace.take<int32_t>(chosen.count * chosen.width)),
        weights(workspace.take<float>(chosen.count * chosen.width)),
        runs(workspace.take<Run>(experts)) {
    int32_t* cursors = workspace.take<int32_t>(experts);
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
        const int32_t place = cursors[chosen[row][k]]++;
        rows[place] = int32_t(row), weights[place] = chosen_weights[row][k];
      }
  }
};

// `hidden` has a row for each (row, expert) pair.
void experts(Pool& pool, Rows x, RowsOf<int32_t> chosen, Rows weights, Matrix gate_up, Matrix down, double limit,
             Rows hidden, Rows out, Workspace workspace) {
  const Assignments work(chosen, weights, gate_up.groups, workspace);
  pool.report_work(work.run_count);

  const Activations inputs = prepare(pool, x, gate_up, workspace);
  const int64_t panels = ceil_div(gate_up.strips, PANEL_STRIPS), tasks = work.run_count * panels;
  run_tasks(pool, tasks, [&](int64_t task, char* scratch) {
    const Assignments::Run run = work.runs[task / panels];
    const int64_t first_strip = task % panels * PANEL_STRIPS;
    Panel panel{run.expert, first_strip, min<int64_t>(PANEL_STRIPS, gate_up.strips - first_strip), nullptr, scratch};
    if (task + 1 < tasks)
      panel.next = gate_up.strip(work.runs[(task + 1) / panels].expert, (task + 1) % panels * PANEL_STRIPS);
    multiply(
        inputs, run.count, [&](int64_t i) { return work.rows[run.first + i]; }, gate_up, panel,
        [&](int64_t i, const float* values) { emit_swiglu(values, panel, limit, hidden[run.first + i]); });
  });

  // A task owns some output columns and visits the experts in order, so each row's sum has one order in any batch.
  const Activations activations = prepare(pool, hidden, down, workspace);
  const int64_t strips = panel_strips(pool, down.strips / 4, 1);  // tasks are long, so each thread gets several
  run_tasks(pool, ceil_div(down.strips, strips), [&](int64_t task, char* scratch) {
    const int64_t first_strip = task * strips, width = min(strips, down.strips - first_strip) * STRIP;
    for (int64_t row = 0; row < out.count; ++row) __builtin_memset(out[row] + first_strip * STRIP, 0, width * 4);
    for (int64_t r = 0; r < work.run_count; ++r) {
      const Assignments::Run run = work.runs[r];
      const char* next = r + 1 < work.run_count ? down.strip(work.runs[r + 1].expert, first_strip)
                                                : down.strip(work.runs[0].expert, first_strip + width / STRIP);
      const Panel panel{run.expert, first_strip, width / STRIP, next, scratch};
      multiply(
          activations, run.count, [&](int64_t i) { return run.first + i; }, down, panel,
          [&](int64_t i, const float* values) {
            float* to = out[work.rows[run.first + i]] + first_strip * STRIP;
            const Floats weight = splat(work.weights[run.first + i]);
            for (int64_t c = 0; c < width; c += LANES) store(to + c, fma(load(values + c), weight, load(to + c)));
          });
    }
  });
}
