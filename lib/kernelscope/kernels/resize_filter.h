// The resize's weights along one axis.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "resize_vectors.h"

namespace {

// Each tap can cost 1/256 of a level, so two passes of this many stay within half a level. A longer filter is cut
// into groups, each with the full 16 bits for its weights, and the groups are added in double.
constexpr int64_t kGroupTaps = 48;

// One axis. Output i is a sum over `taps` inputs from first[i], which all lie inside the image.
struct Filter {
  int64_t outputs, taps = 1, groups;
  std::vector<int32_t> first;
  std::vector<Weight> weights;  // `taps` for each output; each group's add up to 1
  std::vector<double> shares;   // `groups` for each output

  Filter(int64_t inputs, int64_t outputs, bool antialias) : outputs(outputs), first(outputs) {
    const double step = double(inputs) / outputs, support = antialias ? std::max(step, 1.0) : 1.0;
    for (int64_t i = 0; i < outputs; ++i) {
      const double centre = step * (i + 0.5) - 0.5;
      first[i] = std::max(centre - support + 1, 0.0);
      taps = std::max(taps, std::min<int64_t>(std::ceil(centre + support), inputs) - first[i]);
    }
    groups = ceil_div(taps, kGroupTaps);
    weights.resize(outputs * taps);
    shares.resize(outputs * groups);
    for (int64_t i = 0; i < outputs; ++i) {
      first[i] = std::min<int64_t>(first[i], inputs - taps);
      const double centre = step * (i + 0.5) - 0.5 - first[i];
      double* const share = &shares[i * groups];
      double total = 0;
      for (int64_t group = 0, tap = 0; group < groups; ++group, tap += kGroupTaps) {
        total += share[group] = triangle(centre - tap, support, group_taps(group), &weights[i * taps + tap]);
      }
      if (groups > 1) std::for_each(share, share + groups, [&](double& part) { part /= total; });
    }
  }

  int64_t group_taps(int64_t group) const { return std::min(kGroupTaps, taps - group * kGroupTaps); }

  // Writes normalised weights and returns their former sum. It rounds the running sum, so that no error builds up.
  static double triangle(double centre, double support, int count, Weight* to) {
    double running[kGroupTaps], sum = 0;
    for (int tap = 0; tap < count; ++tap) running[tap] = sum += std::max(support - std::abs(tap - centre), 0.0);
    const double unit = sum > 0 ? 65536 / sum : 0;
    for (int tap = 0, before = 0; tap < count; ++tap) {
      const int after = running[tap] * unit + 0.5;
      to[tap] = std::min(after - before, 65535) * 0x10001u;
      before = after;
    }
    return sum;
  }
};

}  // namespace
