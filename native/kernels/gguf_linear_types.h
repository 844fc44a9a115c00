// Decoders for the GGUF types whose codes are stored directly: the legacy types, the K-quants, and those with a table
// of 16 levels. Each comment gives a block's fields in their order. The scale `d` and `dmin` are always in float16.

// The low 4 bits of 16 bytes are the codes of 16 columns, and their high 4 bits are those of the next 16.
template <int OFFSET, class Out, class Convert>
INLINE void write_nibbles(const Out& out, int64_t first_line, const Quad& bytes, const Convert& convert) {
#pragma GCC unroll 8
  for (int line = 0; line < 8; ++line)
    out.template line<OFFSET>(first_line + line, convert(byte_fields(bytes[line % 4], line / 4 * 4, 4), line));
}

template <int OFFSET, class Out>
INLINE void write_4_bit_codes(const Out& out, const Quad& bytes) {
  write_nibbles<OFFSET>(out, 0, bytes, [](Words codes, int) { return codes; });
}

// Bit i of `fifth_bits` belongs to column i.
template <int OFFSET, class Out>
INLINE void write_5_bit_codes(const Out& out, const Quad& bytes, Words fifth_bits) {
  write_nibbles<OFFSET>(out, 0, bytes, [=](Words codes, int line) {
    return select_by_bits(repeat_byte(fifth_bits, line / 2), line % 2, Octets(codes) + 16, Octets(codes));
  });
}

template <int BIAS, class Out>
INLINE void write_levels(const Out& out, int64_t first_line, const Quad& bytes, const Codebook& codebook) {
  const Words levels = codebook.table(0, BIAS);
  write_nibbles<BIAS>(out, first_line, bytes, [=](Words indices, int) { return look_up_bytes(levels, indices); });
}

#define DECODER(columns, bytes)                                                         \
  static constexpr int COLUMNS = columns, BYTES = bytes;                                \
  static INLINE void decode(const StoredBlock& block, const BlockWriter<CodeForm>& out, \
                            [[maybe_unused]] const Codebook& codebook)

// d, and 32 signed bytes.
struct Q8_0 : CodeForm<32, 128, 255> {
  DECODER(32, 34) {
    out.scale(0, from_float16(block.quad(0)[0]));
    for (int half = 0; half < 2; ++half) {
      const Quad bytes = block.quad(2 + 16 * half);
      for (int i = 0; i < 4; ++i) out.line(4 * half + i, bytes[i]);
    }
  }
};

// d, and 16 bytes of codes.
struct Q4_0 : CodeForm<32, 8, 15> {
  DECODER(32, 18) {
    out.scale(0, from_float16(block.quad(0)[0]));
    write_4_bit_codes<8>(out, block.quad(2));
  }
};

// d, an offset in float16, and 16 bytes of codes.
struct Q4_1 : CodeForm<32, 0, 15, true> {
  DECODER(32, 20) {
    const Words head = block.quad(0)[0];
    out.scale(0, from_float16(head));
    out.min(0, -from_float16(head >> 16));
    write_4_bit_codes<0>(out, block.quad(4));
  }
};

// d, 4 bytes of fifth bits, and 16 bytes of low bits.
struct Q5_0 : CodeForm<32, 16, 31> {
  DECODER(32, 22) {
    const Quad head = block.quad(0);
    out.scale(0, from_float16(head[0]));
    write_5_bit_codes<16>(out, block.quad(6), head[0] >> 16 | head[1] << 16);
  }
};

// d, an offset in float16, 4 bytes of fifth bits, and 16 bytes of low bits.
struct Q5_1 : CodeForm<32, 0, 31, true> {
  DECODER(32, 24) {
    const Quad head = block.quad(0);
    out.scale(0, from_float16(head[0]));
    out.min(0, -from_float16(head[0] >> 16));
    write_5_bit_codes<0>(out, block.quad(8), head[1]);
  }
};

// d, and 16 bytes of indices.
struct IQ4_NL : CodeForm<32, 128, 255> {
  DECODER(32, 18) {
    out.scale(0, from_float16(block.quad(0)[0]));
    write_levels<BIAS>(out, 0, block.quad(2), codebook);
  }
};

// An exponent, and 16 bytes of indices. The levels are twice the FP4 values, so the scale is 2^(exponent - 128).
struct MXFP4 : CodeForm<32, 16, 31> {
  DECODER(32, 17) {
    const Words exponent = block.quad(0)[0] & 0xff;
    out.scale(0, Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23));
    write_levels<BIAS>(out, 0, block.quad(1), codebook);
  }
};

// d, the high 2 bits of eight scales, their low 4 bits, and 16 bytes of indices for each group.
struct IQ4_XS : CodeForm<32, 128, 255> {
  DECODER(256, 136) {
    const Quad head = block.quad(0);
    const Floats d = from_float16(head[0]);
    for (int group = 0; group < 8; ++group) {
      const Words scale = bit_field(head[1], 4 * group, 4) | bit_field(head[0], 16 + 2 * group, 2) << 4;
      out.scale(group, d * to_floats(scale - 32));
      write_levels<BIAS>(out, 8 * group, block.quad(8 + 16 * group), codebook);
    }
  }
};

// Q2_K and Q3_K have 2 bits of each code in 64 bytes. Each 32 bytes hold 128 columns: the lowest 2 bits the first 32,
// and so on. This calls body(line, bits) for the lines in the 16 bytes with this index.
template <class Body>
INLINE void for_2_bit_lines(int index, const Quad& bytes, const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i)
    body(index / 2 * 32 + i / 4 * 8 + index % 2 * 4 + i % 4, i / 4, i % 4, byte_fields(bytes[i % 4], i / 4 * 2, 2));
}

// A byte for each group with its scale and its min, 64 bytes of codes, d, and dmin.
struct Q2_K : CodeForm<16, 0, 3, true> {
  DECODER(256, 84) {
    const Words tail = block.quad(68)[3];
    const Floats d = from_float16(tail);
    const Floats dmin = from_float16(tail >> 16);
    const Quad scales = block.quad(0);
    for (int index = 0; index < 4; ++index) {
      for (int i = 0; i < 4; ++i) {
        out.scale(4 * index + i, d * to_floats(bit_field(scales[index], 8 * i, 4)));
        out.min(4 * index + i, dmin * to_floats(bit_field(scales[index], 8 * i + 4, 4)));
      }
      for_2_bit_lines(index, block.quad(16 + 16 * index),
                      [&](int line, int, int, Words codes) { out.line(line, codes); });
    }
  }
};

// 32 bytes of third bits, 64 bytes of low bits, the low 4 bits of 16 scales, their high 2 bits, and d.
struct Q3_K : CodeForm<16, 4, 7> {
  DECODER(256, 110) {
    const Floats d = from_float16(block.quad(94)[3] >> 16);
    const Quad scale_bits = block.quad(92);
    const Quad third_bits[2] = {block.quad(0), block.quad(16)};
    for (int index = 0; index < 4; ++index) {
      const Words low = byte_fields(scale_bits[1 + index % 2], index / 2 * 4, 4);
      const Words scales = low | byte_fields(scale_bits[3], 2 * index, 2) << 4;
      for (int i = 0; i < 4; ++i) out.scale(4 * index + i, d * to_floats(bit_field(scales, 8 * i, 8) - 32));
      for_2_bit_lines(index, block.quad(32 + 16 * index), [&](int line, int field, int word, Words codes) {
        out.line<4>(line, codes | byte_fields(third_bits[index % 2][word], index / 2 * 4 + field, 1) << 2);
      });
    }
  }
};

// Q4_K and Q5_K begin with d, dmin, and 12 bytes that hold a scale and a min of 6 bits for each of eight groups.
template <class Out>
INLINE void write_k_scales(const Out& out, const Quad& head) {
  const Floats d = from_float16(head[0]);
  const Floats dmin = from_float16(head[0] >> 16);
  const Words scales[2] = {byte_fields(head[1], 0, 6), byte_fields(head[3], 0, 4) | (head[1] >> 2 & 0x30303030)};
  const Words mins[2] = {byte_fields(head[2], 0, 6), byte_fields(head[3], 4, 4) | (head[2] >> 2 & 0x30303030)};
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    out.scale(group, d * to_floats(bit_field(scales[group / 4], group % 4 * 8, 8)));
    out.min(group, dmin * to_floats(bit_field(mins[group / 4], group % 4 * 8, 8)));
  }
}

// Then come 128 bytes of codes. Each 32 bytes have one group in their low 4 bits, and the next in their high 4 bits.
struct Q4_K : CodeForm<32, 0, 15, true> {
  DECODER(256, 144) {
    write_k_scales(out, block.quad(0));
    for (int index = 0; index < 8; ++index) {
      const Quad bytes = block.quad(16 + 16 * index);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i)
        out.line(index / 2 * 16 + i / 4 * 8 + index % 2 * 4 + i % 4, byte_fields(bytes[i % 4], i / 4 * 4, 4));
    }
  }
};

// Before those codes come 32 bytes of fifth bits. Bit g of each belongs to group g.
struct Q5_K : CodeForm<32, 0, 31, true> {
  DECODER(256, 176) {
    write_k_scales(out, block.quad(0));
    for (int half = 0; half < 2; ++half) {
      const Quad fifth_bits = block.quad(16 + 16 * half);
      for (int pair = 0; pair < 4; ++pair) {
        const Quad bytes = block.quad(48 + 32 * pair + 16 * half);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          const int group = 2 * pair + i / 4;
          const Words low = byte_fields(bytes[i % 4], i / 4 * 4, 4);
          out.line(8 * group + 4 * half + i % 4, low | byte_fields(fifth_bits[i % 4], group, 1) << 4);
        }
      }
    }
  }
};

// 128 bytes of low 4 bits, 64 bytes of high 2 bits, a signed byte for each group's scale, and d. Of each 128 columns,
// the first 64 are in the low halves of 64 bytes, and the others in the high halves.
struct Q6_K : CodeForm<16, 32, 63> {
  DECODER(256, 210) {
    const Floats d = from_float16(block.quad(194)[3] >> 16);
    const Quad scales = block.quad(192);
    for (int index = 0; index < 4; ++index) {
      for (int i = 0; i < 4; ++i) out.scale(4 * index + i, d * to_floats(Ints(scales[index] << (24 - 8 * i)) >> 24));
      const int first = index / 2 * 64 + index % 2 * 16;
      const Quad low_bits[2] = {block.quad(first), block.quad(first + 32)};
      for_2_bit_lines(index, block.quad(128 + 16 * index), [&](int line, int field, int word, Words high) {
        out.line<32>(line, byte_fields(low_bits[field % 2][word], field / 2 * 4, 4) | high << 4);
      });
    }
  }
};
