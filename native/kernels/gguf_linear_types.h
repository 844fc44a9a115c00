// Decoders for the GGUF types whose codes are stored directly: the legacy types, the K-quants, and those with a table
// of 16 levels. Each comment gives a block's fields in their order. The scales `d` and `dmin` are in float16.

// Returns a line of 32 columns from 16 bytes, whose low halves hold the first 16 columns.
INLINE Words nibbles_of(const Quad& bytes, int line) { return byte_fields(bytes[line % 4], line / 4 * 4, 4); }

// Adds a fifth bit to those. Bit i of `fifth_bits` belongs to column i.
INLINE Words five_bits_of(const Quad& bytes, Words fifth_bits, int line) {
  const Octets low = Octets(nibbles_of(bytes, line));
  return select_by_bits(repeat_byte(fifth_bits, line / 2), line % 2, low + 16, low);
}

// d, and 32 signed bytes.
struct Q8_0 : CodeForm<32, 128, 255> {
  DECODER(32, 34) {
    const Quad halves[2] = {block.quad(2), block.quad(18)};
    out.put(LINES_OF(halves[line / 4][line % 4]), 0, {from_float16(block.quad(0)[0])});
  }
};

// d, and 16 bytes of codes.
struct Q4_0 : CodeForm<32, 8, 15> {
  DECODER(32, 18) {
    const Quad bytes = block.quad(2);
    out.put(LINES_OF(nibbles_of(bytes, line)), 8, {from_float16(block.quad(0)[0])});
  }
};

// d, an offset in float16, and 16 bytes of codes.
struct Q4_1 : CodeForm<32, 0, 15, true> {
  DECODER(32, 20) {
    const Words head = block.quad(0)[0];
    const Quad bytes = block.quad(4);
    out.put(LINES_OF(nibbles_of(bytes, line)), 0, {from_float16(head)}, {from_float16(head, 1) * -MIN_FACTOR});
  }
};

// d, 4 bytes of fifth bits, and 16 bytes of low bits.
struct Q5_0 : CodeForm<32, 16, 31> {
  DECODER(32, 22) {
    const Quad head = block.quad(0);
    const Quad bytes = block.quad(6);
    const Words fifth_bits = head[0] >> 16 | head[1] << 16;
    out.put(LINES_OF(five_bits_of(bytes, fifth_bits, line)), 16, {from_float16(head[0])});
  }
};

// d, an offset in float16, 4 bytes of fifth bits, and 16 bytes of low bits.
struct Q5_1 : CodeForm<32, 0, 31, true> {
  DECODER(32, 24) {
    const Quad head = block.quad(0);
    const Quad bytes = block.quad(8);
    const Floats min = from_float16(head[0], 1) * -MIN_FACTOR;
    out.put(LINES_OF(five_bits_of(bytes, head[1], line)), 0, {from_float16(head[0])}, {min});
  }
};

// d, and 16 bytes of indices.
struct IQ4_NL : CodeForm<32, 128, 255> {
  DECODER(32, 18) {
    const Words levels = codebook.table(0, BIAS);
    const Quad bytes = block.quad(2);
    out.put(LINES_OF(look_up_bytes(levels, nibbles_of(bytes, line))), BIAS, {from_float16(block.quad(0)[0])});
  }
};

// An exponent, and 16 bytes of indices. The levels are twice the FP4 values, so the scale is 2^(exponent - 128).
struct MXFP4 : CodeForm<32, 16, 31> {
  DECODER(32, 17) {
    const Words levels = codebook.table(0, BIAS);
    const Words exponent = block.quad(0)[0] & 0xff;
    const Floats scale = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    const Quad bytes = block.quad(1);
    out.put(LINES_OF(look_up_bytes(levels, nibbles_of(bytes, line))), BIAS, {scale});
  }
};

// d, the high 2 bits of eight scales, their low 4 bits, and 16 bytes of indices for each group.
struct IQ4_XS : CodeForm<32, 128, 255> {
  DECODER(256, 136) {
    const Words levels = codebook.table(0, BIAS);
    const Quad head = block.quad(0);
    const Floats d = from_float16(head[0]);
    Words low_bits = head[1];
    Words high_bits = head[0] >> 12;
    NO_UNROLL
    for (int group = 0; group < 8; ++group, low_bits >>= 4, high_bits >>= 2) {
      const Floats scale = d * to_floats(((low_bits & 0x0f) | (high_bits & 0x30)) - 32);
      const Quad bytes = block.quad(8 + 16 * group);
      out.put(LINES_OF(look_up_bytes(levels, nibbles_of(bytes, line))), BIAS, {scale});
    }
  }
};

// The K-quants spread 32 columns over 32 bytes, each of which also has bits of other columns.
struct Spread {
  Quad halves[2];

  INLINE Spread(const StoredBlock& block, int64_t offset) : halves{block.quad(offset), block.quad(offset + 16)} {}
  INLINE Words bits(int line, int first, int count) const {
    return byte_fields(halves[line / 4][line % 4], first, count);
  }
  // Does the same, and moves the bits up to bit `to` of their byte.
  INLINE Words bits_at(int line, int first, int count, int to) const {
    const Words bytes = halves[line / 4][line % 4];
    return (first > to ? bytes >> (first - to) : bytes << (to - first)) & ((1u << count) - 1) * 0x01010101 << to;
  }
  INLINE void drop_low_bits(int count) {
    UNROLL
    for (int line = 0; line < 8; ++line) halves[line / 4].words[line % 4] >>= count;
  }
};

// A byte for each group with its scale and its min, 2 bits for each code, d, and dmin.
struct Q2_K : CodeForm<16, 0, 3, true> {
  DECODER(256, 84) {
    const Words tail = block.quad(68)[3];
    const Floats d = from_float16(tail);
    const Floats dmin = from_float16(tail, 1) * MIN_FACTOR;
    const Quad scale_words = block.quad(0);
    NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Spread codes(block, 16 + 32 * half);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto field = [&](int n) {
          return to_floats(bit_field(scale_words[2 * half + i / 2], i % 2 * 16 + 4 * n, 4));
        };
        out.put(LINES_OF(codes.bits(line, 2 * i, 2)), 0, {d * field(0), d * field(2)},
                {dmin * field(1), dmin * field(3)});
      }
    }
  }
};

// Returns one byte of each word as a signed number.
INLINE Floats signed_byte(Words x, int byte) { return to_floats(Ints(x << (24 - 8 * byte)) >> 24); }

// A third bit for each code, its low 2 bits, the low 4 bits of 16 scales, their high 2 bits, and d.
struct Q3_K : CodeForm<16, 4, 7> {
  DECODER(256, 110) {
    const Floats d = from_float16(block.quad(94)[3], 1);
    const Quad scale_bits = block.quad(92);
    Spread third_bits(block, 0);
    NO_UNROLL
    for (int half = 0; half < 2; ++half, third_bits.drop_low_bits(4)) {
      const Spread low_bits(block, 32 + 32 * half);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words high = byte_fields(scale_bits[3], 4 * half + i / 2 * 2, 2);
        const Words scales = Words(Octets(byte_fields(scale_bits[1 + i / 2], 4 * half, 4) | high << 4) - 32);
        out.put(LINES_OF(low_bits.bits(line, 2 * i, 2) | third_bits.bits_at(line, i, 1, 2)), 4,
                {d * signed_byte(scales, i % 2 * 2), d * signed_byte(scales, i % 2 * 2 + 1)});
      }
    }
  }
};

// Q4_K and Q5_K begin with d, dmin, and 12 bytes that hold a scale and a min of 6 bits for each of eight groups.
class KScales {
 public:
  INLINE explicit KScales(const Quad& head)
      : d_(from_float16(head[0])),
        dmin_(from_float16(head[0], 1) * MIN_FACTOR),
        scales_{byte_fields(head[1], 0, 6), byte_fields(head[3], 0, 4) | (head[1] >> 2 & 0x30303030)},
        mins_{byte_fields(head[2], 0, 6), byte_fields(head[3], 4, 4) | (head[2] >> 2 & 0x30303030)} {}

  // Each half of the block has four groups.
  INLINE Floats scale(int half, int group) const { return d_ * to_floats(byte_of(scales_[half], group)); }
  INLINE Floats min(int half, int group) const { return dmin_ * to_floats(byte_of(mins_[half], group)); }

 private:
  Floats d_;
  Floats dmin_;
  Words scales_[2];
  Words mins_[2];
};

// Then come 4 bits for each code.
struct Q4_K : CodeForm<32, 0, 15, true> {
  DECODER(256, 144) {
    const KScales scales(block.quad(0));
    NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const Spread codes(block, 16 + 64 * half + 32 * pair);
        UNROLL
        for (int i = 2 * pair; i < 2 * pair + 2; ++i)
          out.put(LINES_OF(codes.bits(line, i % 2 * 4, 4)), 0, {scales.scale(half, i)}, {scales.min(half, i)});
      }
    }
  }
};

// Then come a fifth bit for each code, and its low 4 bits.
struct Q5_K : CodeForm<32, 0, 31, true> {
  DECODER(256, 176) {
    const KScales scales(block.quad(0));
    Spread fifth_bits(block, 16);
    NO_UNROLL
    for (int half = 0; half < 2; ++half, fifth_bits.drop_low_bits(4)) {
      UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const Spread low_bits(block, 48 + 64 * half + 32 * pair);
        UNROLL
        for (int i = 2 * pair; i < 2 * pair + 2; ++i)
          out.put(LINES_OF(low_bits.bits(line, i % 2 * 4, 4) | fifth_bits.bits_at(line, i, 1, 4)), 0,
                  {scales.scale(half, i)}, {scales.min(half, i)});
      }
    }
  }
};

// The low 4 bits of each code, its high 2 bits, a signed byte for each group's scale, and d.
struct Q6_K : CodeForm<16, 32, 63> {
  DECODER(256, 210) {
    const Floats d = from_float16(block.quad(194)[3], 1);
    const Quad scale_words = block.quad(192);
    NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Spread low_bits[2] = {{block, 64 * half}, {block, 64 * half + 32}};
      const Spread high_bits(block, 128 + 32 * half);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words scales = scale_words[2 * half + i / 2];
        out.put(LINES_OF(low_bits[i % 2].bits(line, i / 2 * 4, 4) | high_bits.bits_at(line, 2 * i, 2, 4)), 32,
                {d * signed_byte(scales, i % 2 * 2), d * signed_byte(scales, i % 2 * 2 + 1)});
      }
    }
  }
};
