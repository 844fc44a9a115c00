// Collectives among the ranks of one machine, through memory that they share. comm/link.py lays that out.
//
// In a round, every rank writes rows into its own mailbox, raises the mailbox's count, waits for the others' counts,
// and reads. A mailbox has two trays that rounds take in turn: a rank can be only one round ahead of another, so it
// never overwrites a tray that is still being read.

constexpr int64_t MAILBOX_HEADER_BYTES = 4096, TRAY_BYTES = 2 << 20;

struct Link {
  char* mailboxes;
  int64_t stride, rank, size;
  const uint64_t* failed;  // once it is set, no rank waits for another

  uint64_t* count(int64_t of) const { return reinterpret_cast<uint64_t*>(mailboxes + of * stride); }

  float* tray(int64_t of, uint64_t round) const {
    return reinterpret_cast<float*>(mailboxes + of * stride + MAILBOX_HEADER_BYTES + round % 2 * TRAY_BYTES);
  }
};

// Offers x, and calls read(row, from) for each row, where from(rank) is that rank's. None is wider than `widest`.
// In a failed group, `out` is zeros, which later kernels can safely read. The work reported is the time spent waiting.
template <class Read>
void exchange(Pool& pool, const Link& link, Rows x, int64_t widest, Rows out, const Read& read) {
  const int64_t stride = round_up(widest, STRIP), most_rows = TRAY_BYTES / 4 / stride;
  int64_t waited = 0;
  for (int64_t first = 0; first < x.count; first += most_rows) {
    const int64_t rows = min(most_rows, x.count - first);
    const uint64_t round = *link.count(link.rank) + 1;
    if (x.width)
      for_each(pool, rows, x.width, [&](int64_t row, char*) {
        __builtin_memcpy(link.tray(link.rank, round) + row * stride, x[first + row], x.width * 4);
      });
    __atomic_store_n(link.count(link.rank), round, __ATOMIC_RELEASE);
    const int64_t since = pool.record ? now() : 0;
    bool arrived = true;
    for (int64_t rank = 0; rank < link.size; ++rank) arrived &= await_count(link.count(rank), round, link.failed);
    waited += pool.record ? now() - since : 0;
    if (out.width)
      for_each(pool, rows, out.width, [&](int64_t row, char*) {
        if (!arrived) return void(__builtin_memset(out[first + row], 0, out.width * 4));
        read(first + row, [&](int64_t rank) { return link.tray(rank, round) + row * stride; });
      });
  }
  pool.report_work(waited);
}

// In rank order, so that every rank gets the same bits.
void sum_ranks(Pool& pool, Rows x, Link link, Rows out) {
  exchange(pool, link, x, x.width, out, [&](int64_t row, const auto& from) {
    float* to = out[row];
    for (int64_t rank = 1; rank < link.size; ++rank) {
      const float *sum = rank == 1 ? from(0) : to, *more = from(rank);
      for (int64_t i = 0; i < x.width; i += LANES) store(to + i, load(sum + i) + load(more + i));
    }
  });
}

// `takes` has, for each rank, the first of its columns to take and their number.
void collect(Pool& pool, Rows x, const int32_t (*takes)[2], int64_t widest, Link link, Rows out) {
  exchange(pool, link, x, widest, out, [&](int64_t row, const auto& from) {
    float* to = out[row];
    for (int64_t rank = 0; rank < link.size; to += takes[rank++][1])
      __builtin_memcpy(to, from(rank) + takes[rank][0], takes[rank][1] * 4);
  });
}
