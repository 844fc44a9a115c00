// Attention and the indexer over a cache that is dealt out among ranks: each works on its own stripe of the entries,
// and the results are merged.

// `parts` is [rows][stripes][heads][width + STRIP], and a part ends in its softmax's peak and total.
void merge_stripes(Pool& pool, Rows parts, int64_t stripes, int64_t width, Rows out) {
  const int64_t heads = out.width / width;
  for_each_part(pool, out.count, heads, stripes * width, [&](int64_t row, int64_t head) {
    const auto part = [&](int64_t stripe) { return parts[row] + (stripe * heads + head) * (width + STRIP); };
    float peak = Softmax::LOWEST, total = 0, *to = out[row] + head * width;
    for (int64_t s = 0; s < stripes; ++s) peak = max(part(s)[width], peak);
    const auto weight = [&](int64_t stripe) { return part(stripe)[width + 1] * exp(part(stripe)[width] - peak); };
    for (int64_t s = 0; s < stripes; ++s) total += weight(s);
    for (int64_t s = 0; s < stripes; ++s) {
      const Floats share = splat(weight(s) / total);
      for (int64_t i = 0; i < width; i += LANES)
        store(to + i, s ? fma(load(part(s) + i), share, load(to + i)) : load(part(s) + i) * share);
    }
  });
}

// Places that it has no pool for, and all those of a row that attends densely, score -INF.
void shortlist_pools(Pool& pool, Indexing call, Workspace workspace) {
  for_each(pool, call.scores.count, call.scores.width, [&](int64_t row, char*) {
    for (int64_t i = 0; i < call.scores.width; ++i) call.scores[row][i] = -INF, call.selection.pools[row][i] = 0;
  });
  select_pools(pool, call, workspace);
}

constexpr int MAX_STRIPES = 8;

// `lists` is [rows][stripes][scores, then pools as int32][budget]. Each list is in position order, and so is their
// merge, which is what lets the earliest win a tie.
void merge_shortlists(Pool& pool, Rows lists, RowsOf<int32_t> chosen) {
  const int64_t budget = chosen.width, stripes = lists.width / (2 * budget);
  for_each(pool, chosen.count, 4 * lists.width, [&](int64_t row, char* scratch) {
    Workspace space = thread_scratch(scratch);
    BestPools best(budget, space);
    int64_t taken[MAX_STRIPES] = {};
    const auto head = [&](int64_t stripe) { return lists[row] + 2 * stripe * budget + taken[stripe]; };
    for (;;) {
      int64_t next = -1;
      for (int64_t s = 0; s < stripes; ++s)
        if (taken[s] < budget && *head(s) > -INF &&
            (next < 0 || load<int32_t>(head(s) + budget) < load<int32_t>(head(next) + budget)))
          next = s;
      if (next < 0) break;
      best.offer(*head(next), load<int32_t>(head(next) + budget));
      ++taken[next];
    }
    best.write(chosen[row], nullptr);
  });
}
