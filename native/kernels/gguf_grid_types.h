// Decoders for the I-quants of 1 to 3 bits. They store an index into a grid for every 4 or 8 columns, and IQ2 and IQ3
// also a sign for each column. Every block has 256 columns, and each comment gives its fields in their order.

// The levels that four grid entries of COLUMNS columns give each row, as lines.
template <int COLUMNS>
struct GridLines {
  Words lines[COLUMNS];
};

// Looks up four grid entries for each row, and adds `bias` to their levels. `even` has the first and the third index
// in its halves, and `odd` the others.
template <int ENTRIES, int COLUMNS>
INLINE GridLines<COLUMNS> look_up_grid(const Codebook& codebook, Words even, Words odd, int bias) {
  constexpr int ENTRY_LINES = COLUMNS / 4;
  GridLines<COLUMNS> result;
#ifdef HAS_WORD_PERMUTE
  const Words pairs[2] = {permute_halves<ENTRIES>(codebook.compact_grid, even),
                          permute_halves<ENTRIES>(codebook.compact_grid, odd)};
  UNROLL
  for (int entry = 0; entry < 4; ++entry) {
    const Words bits = pairs[entry % 2] >> entry / 2 * 16;
    const Words indices = (bits & 0x0f0f) | (bits << 12 & 0x0f0f0000);
    for (int i = 0; i < ENTRY_LINES; ++i)
      result.lines[entry * ENTRY_LINES + i] = look_up_bytes(codebook.table(i, bias), indices);
  }
#else
  uint64_t indices[2][LANES / 2];
  store(indices[0], even);
  store(indices[1], odd);
  UNROLL
  for (int entry = 0; entry < 4; ++entry) {
    const auto address = [&](int lane) {
      return codebook.grid + (indices[entry % 2][lane / 2] >> (lane % 2 * 32 + entry / 2 * 16) & 0xffff) * COLUMNS;
    };
    Words* lines = result.lines + entry * ENTRY_LINES;
    if constexpr (ENTRY_LINES == 1) lines[0] = gather_words(address);
    else gather_word_pairs(address, lines[0], lines[1]);
    for (int i = 0; i < ENTRY_LINES; ++i) lines[i] = Words(Octets(lines[i]) + uint8_t(bias));
  }
#endif
  return result;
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

// Gives a line of IQ2 or IQ3 levels their signs. `signs` has a bit for each of 32 columns.
INLINE Words with_signs(Words levels, int bias, Words signs, int line) {
  return select_by_bits(repeat_byte(signs, line / 2), line % 2, uint8_t(2 * bias) - Octets(levels), Octets(levels));
}

// IQ1's levels are in eighths. This shifts them by one eighth: downwards if `is_down` is not 0, and otherwise upwards.
INLINE Words shifted(Words levels, Words is_down) { return Words(Octets(levels) + (Octets(is_down != 0) | 1)); }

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
    const Floats d = from_float16(block.quad(0)[0]) * 0.125f;
    NO_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Quad words = block.quad(2 + 16 * pair);
      NO_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const auto levels = look_up_grid<256, 8>(codebook, even_bytes(words[i]), odd_bytes(words[i]), BIAS);
        const Words signs = unpack_7_bit_signs(words[i + 1]);
        out.put(LINES_OF(with_signs(levels.lines[line], BIAS, signs, line)), BIAS,
                {odd_multiple(d, words[i + 1] >> 28)});
      }
    }
  }
};

// d, 9 bits of index and 7 of signs for each 8 columns, and the scales.
struct IQ2_XS : CodeForm<16, 64, 127> {
  DECODER(256, 74) {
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
        const auto levels = look_up_grid<512, 8>(codebook, even & 0x01ff01ff, odd & 0x01ff01ff, BIAS);
        out.put(LINES_OF(with_signs(levels.lines[line], BIAS, signs, line)), BIAS, iq2_scales(d, tail, 2 * pair + i));
      }
    }
  }
};

// d, 32 low bytes of indices, 32 bytes of signs, the high 2 bits of each index, and the scales.
struct IQ2_S : CodeForm<16, 64, 127> {
  DECODER(256, 82) {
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
        const auto levels = look_up_grid<1024, 8>(codebook, even, odd, BIAS);
        out.put(LINES_OF(with_signs(levels.lines[line], BIAS, signs[i], line)), BIAS,
                iq2_scales(d, tail, 4 * half + i));
      }
    }
  }
};

// d, 64 indices, and a word of signs for each 32 columns, with a scale in its top 4 bits.
struct IQ3_XXS : CodeForm<32, 64, 127> {
  DECODER(256, 98) {
    const Floats d = from_float16(block.quad(0)[0]) * 0.25f;
    const Quad sign_words[2] = {block.quad(66), block.quad(82)};
    const auto look_up = [&](Words four) __attribute__((always_inline)) {
      return look_up_grid<256, 4>(codebook, even_bytes(four), odd_bytes(four), BIAS);
    };
    NO_UNROLL
    for (unsigned pair = 0; pair < 4; ++pair) {
      const Quad indices = block.quad(2 + 16 * pair);
      NO_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Words sign_word = sign_words[pair / 2][pair % 2 * 2 + i];
        const Words signs = unpack_7_bit_signs(sign_word);
        const GridLines<4> levels[2] = {look_up(indices[2 * i]), look_up(indices[2 * i + 1])};
        out.put(LINES_OF(with_signs(levels[line / 4].lines[line % 4], BIAS, signs, line)), BIAS,
                {odd_multiple(d, sign_word >> 28)});
      }
    }
  }
};

// d, 64 low bytes of indices, the ninth bit of each, 32 bytes of signs, and 4 bits for each group's scale.
struct IQ3_S : CodeForm<32, 16, 31> {
  DECODER(256, 110) {
    const Floats d = from_float16(block.quad(0)[0]);
    const Quad rest[3] = {block.quad(66), block.quad(82), block.quad(94)};
    const Words signs[8] = {rest[0][2], rest[0][3], rest[1][0], rest[1][1],
                            rest[1][2], rest[1][3], rest[2][1], rest[2][2]};
    const auto look_up = [&](Words low, Words ninth_bits) __attribute__((always_inline)) {
      const Words high = (ninth_bits & 15) | ninth_bits << 14;
      const Words even = even_bytes(low) | (high << 8 & 0x01000100);
      const Words odd = odd_bytes(low) | (high << 7 & 0x01000100);
      return look_up_grid<512, 4>(codebook, even, odd, BIAS);
    };
    Words scales = rest[2][3];
    NO_UNROLL
    for (unsigned pair = 0; pair < 4; ++pair) {
      const Quad low = block.quad(2 + 16 * pair);
      Words ninth_bits = rest[0][pair / 2] >> pair % 2 * 16;
      NO_UNROLL
      for (int i = 0; i < 2; ++i, ninth_bits >>= 8, scales >>= 4) {
        const GridLines<4> levels[2] = {look_up(low[2 * i], ninth_bits), look_up(low[2 * i + 1], ninth_bits >> 4)};
        out.put(LINES_OF(with_signs(levels[line / 4].lines[line % 4], BIAS, signs[2 * pair + i], line)), BIAS,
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
      const auto levels = look_up_grid<2048, 8>(codebook, even, odd, BIAS);
      out.put(LINES_OF(shifted(levels.lines[line], bits >> 15)), BIAS, {odd_multiple(d, bit_field(bits, 12, 3))});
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
      const auto levels = look_up_grid<2048, 8>(codebook, even, odd, BIAS);
      const Words scales = tail[2 + part / 4] >> (part / 2 % 2 * 16 + part % 2 * 6);
      out.put(LINES_OF(shifted(levels.lines[line], bits & 8u << line / 2 * 4)), BIAS,
              {odd_multiple(d, scales & 7), odd_multiple(d, scales >> 3 & 7)});
    }
  }
};

#undef DECODER
#undef LINES_OF
