// What the decoders of GGUF's quantised types read and write.
//
// A GGUF matrix keeps the file's layout: each row is a run of quantisation blocks. A decoder loads the same bytes of
// LANES rows and transposes them, so that each row gets a lane. It then unpacks them, 32 columns at a time, into the
// one form that every type has in common:
//
//   weight = scale * code - min
//
// The code is a byte. A group of 16 or 32 columns shares the float32 scale, and the min if the type has one. Decoding
// is exact, so the weights keep their stored values.

// A block of activations stores its sums times minus this, which undoes the bias that VNNI needs in signed codes.
constexpr int SUM_FACTOR = 128;
constexpr float MIN_FACTOR = 1.0f / SUM_FACTOR;  // Decoders multiply each min by this, to make up for that.

// What a type's decoded form is like. Its codes are from -ZERO to MAX - ZERO. Types with mins have no negative codes.
template <int GROUP_COLUMNS, int ZERO, int MAX, bool WITH_MINS = false>
struct CodeForm {
  static constexpr int GROUP = GROUP_COLUMNS;
  static constexpr bool HAS_MINS = WITH_MINS;
  // x86 multiplies unsigned codes by signed activations, so there BIAS is added to each code. Without VNNI, the
  // products are added in 16 bits, which is exact for SHORT_SUM_LINES lines. If that is 0, the codes stay signed.
#if defined(HAS_ACC16)
  static constexpr int SHORT_SUM_LINES = min(GROUP / 4, MAX < 16 ? 8 : MAX < 32 ? 4 : MAX < 64 ? 2 : MAX < 128 ? 1 : 0);
  static constexpr int BIAS = SHORT_SUM_LINES ? ZERO : 0;
#else
  static constexpr int SHORT_SUM_LINES = 0;
  static constexpr int BIAS = INT8_FORM == SHIFTED && ZERO ? SUM_FACTOR : 0;
#endif
  static_assert((ZERO & (ZERO - 1)) == 0, "the bias is undone with a shift, so it must be a power of two");
};

// Four consecutive words of each of LANES rows.
struct Quad {
  Words words[4];
  const Words& operator[](int index) const { return words[index]; }
};

// These interleave the low or the high halves of each 128 bits of two vectors, in units of WIDTH lanes.
template <int WIDTH, int HALF>
struct Unpack {
  static constexpr int source(int lane) {
    return lane / WIDTH % 2 * LANES + lane / 4 * 4 + 2 * HALF + (WIDTH == 1 ? lane % 4 / 2 : lane % 2);
  }
};

// One quantisation block of each of LANES consecutive rows.
struct StoredBlock {
  const char* data;
  int64_t stride;

  // Loads 16 bytes of each row. The offset may be unaligned, but no decoder reads past the end of its block.
  INLINE Quad quad(int64_t offset) const {
    Floats rows[4];
    const char* row = data + offset;
    UNROLL
    for (int r = 0; r < 4; ++r, row += stride) {
      asm("" : "+r"(row));  // The compiler would otherwise keep a pointer for every row, and run out of registers.
      rows[r] = Floats(load_quads(row, 4 * stride));
    }
    const Floats low01 = shuffle<Unpack<1, 0>>(rows[0], rows[1]);
    const Floats high01 = shuffle<Unpack<1, 1>>(rows[0], rows[1]);
    const Floats low23 = shuffle<Unpack<1, 0>>(rows[2], rows[3]);
    const Floats high23 = shuffle<Unpack<1, 1>>(rows[2], rows[3]);
    return {Words(shuffle<Unpack<2, 0>>(low01, low23)), Words(shuffle<Unpack<2, 1>>(low01, low23)),
            Words(shuffle<Unpack<2, 0>>(high01, high23)), Words(shuffle<Unpack<2, 1>>(high01, high23))};
  }
};

// The scales or the mins of 32 columns. With groups of 32 columns, only the first is used.
struct PerGroup {
  Floats first{};
  Floats second{};
  INLINE Floats operator[](int half) const { return half ? second : first; }
};

// A type's decoder passes each 32 columns of a block, in order, to out.put(lines, offset, scales, mins). lines(i) is
// the codes of the i-th four of those columns, each plus `offset`, like a line of a packed INT8 matrix.
#define DECODER(columns, bytes)                          \
  static constexpr int COLUMNS = columns, BYTES = bytes; \
  template <class Out>                                   \
  static INLINE void decode(const StoredBlock& block, Out& out, [[maybe_unused]] const Codebook& codebook)
#define LINES_OF(codes) [&](int line) __attribute__((always_inline)) { return codes; }

// The tables of a type whose stored bits are indices. ops/native/codebooks.py builds them from the gguf package.
struct Codebook {
  int8_t levels[2][16];  // The codes that 4 bits stand for. In a grid of 8 columns, 4 bits stand for one from each.
  int8_t padding[32];
  // Each entry has four such indices, in the order 0, 2, 1, 3. This form of the grid fits in a few vectors.
  uint16_t compact_grid[2048];
  int8_t grid[2048 * 8];  // Each entry has the levels of its 4 or 8 columns.

  // Returns a table for `look_up_bytes`, with `bias` added to each level.
  INLINE Words table(int which, int bias) const { return Words(Octets(load_quads(levels[which], 0)) + uint8_t(bias)); }
};

// Returns `count` bits of each word from bit `first` on.
INLINE Words bit_field(Words x, uint32_t first, int count) { return x >> first & ((1u << count) - 1); }

// Does the same for each byte.
INLINE Words byte_fields(Words x, uint32_t first, int count) { return x >> first & ((1u << count) - 1) * 0x01010101; }

INLINE Words byte_of(Words x, int byte) { return byte == 3 ? x >> 24 : bit_field(x, 8 * byte, 8); }

INLINE Floats to_floats(Words small) { return to_floats(Ints(small)); }

// Returns one byte of each word, repeated in all four bytes.
INLINE Words repeat_byte(Words x, uint32_t byte) {
  return look_up_bytes(x, ((Words(lane_numbers()) % 4) * 4 + byte) * 0x01010101);
}

// Each byte of `repeated` has one bit for each column of two lines. This chooses between `if_set` and `if_clear` by
// those of the first or the second line.
INLINE Words select_by_bits(Words repeated, int line, Octets if_set, Octets if_clear) {
  return Words(Octets(repeated & (line ? 0x80402010 : 0x08040201)) != 0 ? if_set : if_clear);
}
