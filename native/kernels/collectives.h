// Collectives (all_reduce and all_gather) among the ranks of one machine, through shared memory that headrace.comm lays
// out.
//
// Each rank has a mailbox, which holds a counter and two buffers. In a round, every rank writes rows into its own
// buffer, raises its counter, waits for the other ranks' counters, and reads their buffers. Rounds alternate between
// the two buffers. A rank can be at most one round ahead of another, so it never overwrites a buffer that is still
// being read.

constexpr int64_t MAILBOX_HEADER_BYTES = 4096;
constexpr int64_t BUFFER_BYTES = 2 << 20;

struct Communicator {
  char* mailboxes;
  int64_t stride;
  int64_t rank;
  int64_t size;
  const uint64_t* failed;  // Once this flag is set, no rank waits for another.

  uint64_t* counter(int64_t owner) const { return reinterpret_cast<uint64_t*>(mailboxes + owner * stride); }

  float* buffer(int64_t owner, uint64_t round) const {
    return reinterpret_cast<float*>(mailboxes + owner * stride + MAILBOX_HEADER_BYTES + round % 2 * BUFFER_BYTES);
  }
};

// Publishes x to the other ranks, and calls read(row, row_of_rank) for each row, where row_of_rank(rank) points to that
// rank's row. No rank's x is wider than `max_width`.
//
// If the group has failed, `out` is filled with zeros, which later kernels can safely read. The work that it reports to
// the profiler is the time spent waiting for other ranks.
template <class Read>
void exchange_rows(ThreadPool& thread_pool, const Communicator& comm, Rows x, int64_t max_width, Rows out,
                   const Read& read) {
  const int64_t stride = round_up(max_width, STRIP);
  const int64_t max_rows = BUFFER_BYTES / 4 / stride;
  int64_t waited = 0;
  for (int64_t first = 0; first < x.count; first += max_rows) {
    const int64_t rows = min(max_rows, x.count - first);
    const uint64_t round = *comm.counter(comm.rank) + 1;
    if (x.width)
      for_each(thread_pool, rows, x.width, [&](int64_t row, char*) {
        __builtin_memcpy(comm.buffer(comm.rank, round) + row * stride, x[first + row], x.width * 4);
      });
    __atomic_store_n(comm.counter(comm.rank), round, __ATOMIC_RELEASE);
    const int64_t since = thread_pool.record ? now() : 0;
    bool arrived = true;
    for (int64_t rank = 0; rank < comm.size; ++rank)
      arrived &= wait_for_counter(comm.counter(rank), round, comm.failed);
    waited += thread_pool.record ? now() - since : 0;
    if (out.width)
      for_each(thread_pool, rows, out.width, [&](int64_t row, char*) {
        if (!arrived) {
          __builtin_memset(out[first + row], 0, out.width * 4);
          return;
        }
        read(first + row, [&](int64_t rank) { return comm.buffer(rank, round) + row * stride; });
      });
  }
  thread_pool.report_work(waited);
}

// The all_reduce. It adds in rank order, so that every rank gets the same bits.
void sum_ranks(ThreadPool& thread_pool, Rows x, Communicator comm, Rows out) {
  exchange_rows(thread_pool, comm, x, x.width, out, [&](int64_t row, const auto& row_of_rank) {
    float* to = out[row];
    for (int64_t rank = 1; rank < comm.size; ++rank) {
      const float* sum = rank == 1 ? row_of_rank(0) : to;
      const float* addend = row_of_rank(rank);
      for (int64_t i = 0; i < x.width; i += LANES) store(to + i, load(sum + i) + load(addend + i));
    }
  });
}

// The all_gather of some columns from each rank. For each rank, `column_ranges` has the first column and the count.
void collect(ThreadPool& thread_pool, Rows x, const int32_t (*column_ranges)[2], int64_t max_width, Communicator comm,
             Rows out) {
  exchange_rows(thread_pool, comm, x, max_width, out, [&](int64_t row, const auto& row_of_rank) {
    float* to = out[row];
    for (int64_t rank = 0; rank < comm.size; ++rank) {
      __builtin_memcpy(to, row_of_rank(rank) + column_ranges[rank][0], column_ranges[rank][1] * 4);
      to += column_ranges[rank][1];
    }
  });
}
