// Decoders for the I-quants of 1 to 3 bits. They store an index into a grid for every 4 or 8 columns, and IQ2 and IQ3
// also a sign for each column. Every block has 256 columns, and each comment gives its fields in their order.

// Spreads the four 4-bit indices of a grid entry over the bytes of a word, in the order 0, 2, 1, 3.
INLINE Words spread_entry(Words entry) { return (entry & 0x0f0f) | (entry << 12 & 0x0f0f0000); }

// Looks up four grid entries for each row. `even` has the first and the third index in its halves, and `odd` the rest.
template <int ENTRIES>
INLINE Quad look_up_grid(const Codebook& codebook, Words even, Words odd) {
  Words entries[4];
  look_up_halves<ENTRIES>(codebook.grid, even, entries[0], entries[2]);
  look_up_halves<ENTRIES>(codebook.grid, odd, entries[1], entries[3]);
  return {spread_entry(entries[0]), spread_entry(entries[1]), spread_entry(entries[2]), spread_entry(entries[3])};
}

// These two split a word of four indices, a byte each, for look_up_grid.
INLINE Words even_bytes(Words x) { return x & 0x00ff00ff; }
INLINE Words odd_bytes(Words x) { return x >> 8 & 0x00ff00ff; }

// Each byte has the signs of seven columns. This adds the eighth, which makes the number of negative ones even.
INLINE Words with_parity(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x80808080);
}

// Returns a byte of signs for every 8 columns, from the low 28 bits of a word.
INLINE Words unpack_7_bit_signs(Words x) {
  return with_parity((x & 0x7f) | (x << 1 & 0x7f00) | (x << 2 & 0x7f0000) | (x << 3 & 0x7f000000));
}

// The codes of IQ2 and IQ3, which are levels with signs. Each has BIAS added.
template <int BIAS>
class SignedLevels {
 public:
  INLINE explicit SignedLevels(const Codebook& codebook) : tables_{codebook.table(0, BIAS), codebook.table(1, BIAS)} {}

  // Returns a line of 32 columns, whose signs are the bits of `signs`. `entry` is the grid entry that covers the line.
  INLINE Words codes(int line, Words entry, Words signs) const {
    const Octets positive = Octets(look_up_bytes(tables_[line % 2], entry));
    return select_by_bits(repeat_byte(signs, line / 2), line % 2, uint8_t(2 * BIAS) - positive, positive);
  }

 private:
  Words tables_[2];
};

// Returns a line of an IQ1 entry, plus `bias`. The levels are in eighths, and are all shifted by one eighth: downwards
// if `is_down` is not 0, and otherwise upwards.
INLINE Words iq1_codes(int line, Words entry, Words is_down, const Codebook& codebook, int bias) {
  return Words(Octets(look_up_bytes(codebook.table(line % 2, bias), entry)) + (Octets(is_down != 0) | 1));
}

// The I-quants scale a group by an odd multiple of a fraction of d.
INLINE Floats odd_multiple(Floats fraction_of_d, Words scale) { return fraction_of_d * to_floats(2 * scale + 1); }

// IQ2_XS and IQ2_S end with 4 bits for each group's scale. Returns those of one of the block's eight parts.
INLINE PerGroup iq2_scales(Floats fraction_of_d, const Quad& tail, int part) {
  const Words scales = tail[2 + part / 4] >> part % 4 * 8;
  return {odd_multiple(fraction_of_d, scales & 15), odd_multiple(fraction_of_d, scales >> 4 & 15)};
}

// d, and then two words for each 32 columns: one of indices, and one of signs with a scale in its top 4 bits.
struct IQ2_XXS : CodeForm<32, 64, 127> {
  DECODER(256, 66) {
    const SignedLevels<BIAS> levels(codebook);
    const Floats d = from_float16(block.quad(0)[0]) * 0.125f;
    NO_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Quad words = block.quad(2 + 16 * pair);
      NO_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const Quad entries = look_up_grid<256>(codebook, even_bytes(words[i]), odd_bytes(words[i]));
        const Words signs = unpack_7_bit_signs(words[i + 1]);
        out.put(LINES_OF(levels.codes(line, entries[line / 2], signs)), BIAS, {odd_multiple(d, words[i + 1] >> 28)});
      }
    }
  }
};

// d, 9 bits of index and 7 of signs for each 8 columns, and the scales.
struct IQ2_XS : CodeForm<16, 64, 127> {
  DECODER(256, 74) {
    const SignedLevels<BIAS> levels(codebook);
    const Floats d = from_float16(block.quad(0)[0]) * 0.125f;
    const Quad tail = block.quad(58);
    NO_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Quad words = block.quad(2 + 16 * pair);
      NO_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Words even = (words[2 * i] & 0xffff) | words[2 * i + 1] << 16;
        const Words odd = words[2 * i] >> 16 | (words[2 * i + 1] & 0xffff0000);
        const Words signs = with_parity((even >> 9 & 0x007f007f) | (odd >> 1 & 0x7f007f00));
        const Quad entries = look_up_grid<512>(codebook, even & 0x01ff01ff, odd & 0x01ff01ff);
        out.put(LINES_OF(levels.codes(line, entries[line / 2], signs)), BIAS, iq2_scales(d, tail, 2 * pair + i));
      }
    }
  }
};

// d, 32 low bytes of indices, 32 bytes of signs, the high 2 bits of each index, and the scales.
struct IQ2_S : CodeForm<16, 64, 127> {
  DECODER(256, 82) {
    const SignedLevels<BIAS> levels(codebook);
    const Floats d = from_float16(block.quad(0)[0]) * 0.125f;
    const Quad tail = block.quad(66);
    NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Quad low = block.quad(2 + 16 * half);
      const Quad signs = block.quad(34 + 16 * half);
      NO_UNROLL
      for (int i = 0; i < 4; ++i) {
        Words high = bit_field(tail[half], 8 * i, 8);
        high |= high << 12;
        const Words even = even_bytes(low[i]) | (high << 8 & 0x03000300);
        const Words odd = odd_bytes(low[i]) | (high << 6 & 0x03000300);
        const Quad entries = look_up_grid<1024>(codebook, even, odd);
        out.put(LINES_OF(levels.codes(line, entries[line / 2], signs[i])), BIAS, iq2_scales(d, tail, 4 * half + i));
      }
    }
  }
};

// d, 64 indices, and a word of signs for each 32 columns, with a scale in its top 4 bits.
struct IQ3_XXS : CodeForm<32, 64, 127> {
  DECODER(256, 98) {
    const SignedLevels<BIAS> levels(codebook);
    const Floats d = from_float16(block.quad(0)[0]) * 0.25f;
    const Quad sign_words[2] = {block.quad(66), block.quad(82)};
    const auto look_up = [&](Words four) { return look_up_grid<256>(codebook, even_bytes(four), odd_bytes(four)); };
    NO_UNROLL
    for (unsigned pair = 0; pair < 4; ++pair) {
      const Quad indices = block.quad(2 + 16 * pair);
      NO_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Words sign_word = sign_words[pair / 2][pair % 2 * 2 + i];
        const Words signs = unpack_7_bit_signs(sign_word);
        const Quad entries[2] = {look_up(indices[2 * i]), look_up(indices[2 * i + 1])};
        out.put(LINES_OF(levels.codes(line, entries[line / 4][line % 4], signs)), BIAS,
                {odd_multiple(d, sign_word >> 28)});
      }
    }
  }
};

// d, 64 low bytes of indices, the ninth bit of each, 32 bytes of signs, and 4 bits for each group's scale.
struct IQ3_S : CodeForm<32, 16, 31> {
  DECODER(256, 110) {
    const SignedLevels<BIAS> levels(codebook);
    const Floats d = from_float16(block.quad(0)[0]);
    const Quad rest[3] = {block.quad(66), block.quad(82), block.quad(94)};
    const Words signs[8] = {rest[0][2], rest[0][3], rest[1][0], rest[1][1],
                            rest[1][2], rest[1][3], rest[2][1], rest[2][2]};
    const auto look_up = [&](Words low, Words ninth_bits) __attribute__((always_inline)) {
      const Words high = (ninth_bits & 15) | ninth_bits << 14;
      const Words even = even_bytes(low) | (high << 8 & 0x01000100);
      const Words odd = odd_bytes(low) | (high << 7 & 0x01000100);
      return look_up_grid<512>(codebook, even, odd);
    };
    Words scales = rest[2][3];
    NO_UNROLL
    for (unsigned pair = 0; pair < 4; ++pair) {
      const Quad low = block.quad(2 + 16 * pair);
      Words ninth_bits = rest[0][pair / 2] >> pair % 2 * 16;
      NO_UNROLL
      for (int i = 0; i < 2; ++i, ninth_bits >>= 8, scales >>= 4) {
        const Quad entries[2] = {look_up(low[2 * i], ninth_bits), look_up(low[2 * i + 1], ninth_bits >> 4)};
        out.put(LINES_OF(levels.codes(line, entries[line / 4][line % 4], signs[2 * pair + i])), BIAS,
                {odd_multiple(d, scales & 15)});
      }
    }
  }
};

// d, 32 low bytes of indices, and 16 bits for each group: 3 high bits for each index, 3 of scale, and the shift's sign.
struct IQ1_S : CodeForm<32, 16, 31> {
  DECODER(256, 50) {
    const Floats d = from_float16(block.quad(0)[0]) * 0.125f;
    const Quad low[2] = {block.quad(2), block.quad(18)};
    const Quad tail = block.quad(34);
    NO_UNROLL
    for (unsigned group = 0; group < 8; ++group) {
      const Words bits = bit_field(tail[group / 2], group % 2 * 16, 16);
      const Words high = (bits & 0x3f) | bits >> 6 << 16;
      const Words even = even_bytes(low[group / 4][group % 4]) | (high << 8 & 0x07000700);
      const Words odd = odd_bytes(low[group / 4][group % 4]) | (high << 5 & 0x07000700);
      const Quad entries = look_up_grid<2048>(codebook, even, odd);
      out.put(LINES_OF(iq1_codes(line, entries[line / 2], bits >> 15, codebook, BIAS)), BIAS,
              {odd_multiple(d, bit_field(bits, 12, 3))});
    }
  }
};

// 32 low bytes of indices, and 4 bits for each: its 3 high bits and its shift's sign. Then come four 16-bit fields,
// each with four scales of 3 bits and, at the top, a quarter of d.
struct IQ1_M : CodeForm<16, 16, 31> {
  DECODER(256, 56) {
    const Quad tail = block.quad(40);
    const auto half_of_d = [](Words fields) { return bit_field(fields, 12, 4) | fields >> 28 << 4; };
    const Floats d = from_float16(half_of_d(tail[2]) | half_of_d(tail[3]) << 8) * 0.125f;
    const Quad low[2] = {block.quad(0), block.quad(16)};
    const Quad nibbles = block.quad(32);
    NO_UNROLL
    for (unsigned part = 0; part < 8; ++part) {
      const Words bits = bit_field(nibbles[part / 2], part % 2 * 16, 16);
      const Words high = (bits & 0xff) | bits >> 8 << 16;
      const Words even = even_bytes(low[part / 4][part % 4]) | (high << 8 & 0x07000700);
      const Words odd = odd_bytes(low[part / 4][part % 4]) | (high << 4 & 0x07000700);
      const Quad entries = look_up_grid<2048>(codebook, even, odd);
      const Words scales = tail[2 + part / 4] >> (part / 2 % 2 * 16 + part % 2 * 6);
      out.put(LINES_OF(iq1_codes(line, entries[line / 2], bits & 8u << line / 2 * 4, codebook, BIAS)), BIAS,
              {odd_multiple(d, scales & 7), odd_multiple(d, scales >> 3 & 7)});
    }
  }
};

#undef DECODER
#undef LINES_OF
