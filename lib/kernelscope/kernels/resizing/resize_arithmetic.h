// The resize's two kinds of 16-bit fixed point: one for filters without negative weights, and one for those with.
#pragma once

#include "resize_vectors.h"

namespace {

// A weight is a fraction of 2**16. Values and sums are levels with 8 bits after the point.
struct Unsigned {
  using Lane = uint16_t;
  // What the weights of the first pass and of the last add up to.
  static constexpr double kOne = 1 << 16, kLastOne = kOne;
  // Each tap can cost 1/256 of a level, so two passes of this many stay within half a level. A longer filter is cut
  // into groups, each with the full 16 bits for its weights, and the groups are added in double.
  static constexpr int64_t kGroupTaps = 48;
  // Loops are unrolled for filters from this length up to 6.
  static constexpr int kUsualTaps = 2;

  static INLINE Words times(Words values, Words weight) { return scale(values, weight); }
  static INLINE Words even_bytes(Words pairs) { return pairs << 8; }
  // Odd and even bytes must round alike, since a crop can turn one kind into the other.
  static INLINE Words odd_bytes(Words pairs) { return pairs & 0xff00; }
  static INLINE Words between_passes(Words sums) { return sums; }
  // Where the second pass starts: half a level, and the half unit that each truncated product loses on average.
  static Weight rounding(int64_t taps) { return (128 + taps / 2) * 0x10001u; }
  // The finished level, in the high byte.
  static INLINE Words levels(Words sums) { return sums; }
};

// A value is 257 times its level, less 2**15, so that the levels 0 to 255 fill a signed lane and saturation clips them.
// A weight is a fraction of 2**14. A sum is thus half a value, with room for 128 levels of overshoot on either side.
struct Signed {
  using Lane = int16_t;
  static constexpr double kOne = 1 << 14;
  // These weights take the 257 back to 256. The last sum is then 128 * (level - 128) + 64, and truncation rounds it.
  static constexpr double kLastOne = 16320;
  // Products are rounded, so their errors tend to cancel. Over this many they add up to about 1/20 of a level.
  static constexpr int64_t kGroupTaps = 128;
  static constexpr int kUsualTaps = 4;

  static INLINE Words times(Words values, Words weight) { return scale_signed(values, weight); }
  static INLINE Words even_bytes(Words pairs) { return repeat_byte(pairs, 0) ^ 0x8000; }
  static INLINE Words odd_bytes(Words pairs) { return repeat_byte(pairs, 1) ^ 0x8000; }
  static INLINE Words low_bytes(Words bytes) { return zip_low_bytes(bytes, bytes ^ 0x8080); }
  static INLINE Words high_bytes(Words bytes) { return zip_high_bytes(bytes, bytes ^ 0x8080); }
  static INLINE Words between_passes(Words sums) { return twice_saturated(sums); }
  static Weight rounding(int64_t) { return 0; }
  static INLINE Words levels(Words sums) { return twice_saturated(sums) ^ 0x8000; }
  // The finished levels of two vectors of sums, as bytes in their order.
  static INLINE Words bytes(Words a, Words b) {
    return narrow((Words)((SignedWords)a >> 7), (Words)((SignedWords)b >> 7)) ^ 0x8080;
  }
};

// The sum of a long filter's groups.
template <class Math>
struct Total {
  double lanes[kLanes] = {};

  void add(Words words, double share) {
    typename Math::Lane values[kLanes];
    std::memcpy(values, &words, sizeof words);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[lane] * share;
  }

  Words rounded() const {
    constexpr double kLift = 1 << 16;  // so that truncation rounds negative sums down too; the lane drops it again
    uint16_t values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = int32_t(lanes[lane] + (kLift + 0.5));
    return load(values);
  }
};

}  // namespace
