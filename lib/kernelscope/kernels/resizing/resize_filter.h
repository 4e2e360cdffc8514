// The resize's weights along one axis.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "resize_arithmetic.h"

namespace {

// In the order of the Python module's FILTERS.
enum class Shape { kNearest, kBilinear, kBicubic, kLanczos };

struct Method {
  Shape shape;
  bool antialias;

  bool overshoots() const { return shape == Shape::kBicubic || shape == Shape::kLanczos; }
  double radius() const { return shape == Shape::kLanczos ? 3 : shape == Shape::kBicubic ? 2 : 1; }
};

// `inputs` pixels become `resized`, of which the central `outputs` are kept.
struct Axis {
  int64_t inputs, resized, outputs;

  double step() const { return double(inputs) / resized; }
  int64_t skipped() const { return (resized - outputs) / 2; }
  // Where output i lies among the inputs.
  double centre(int64_t i) const { return step() * (skipped() + i + 0.5) - 0.5; }
};

INLINE Doubles magnitude(Doubles x) { return x < 0 ? -x : x; }

// Keys' cubic, whose slope at 1 is `a`.
INLINE Doubles cubic(Doubles distance, double a) {
  const Doubles x = magnitude(distance);
  const Doubles near = ((a + 2) * x - (a + 3)) * x * x + 1, far = a * (x - 1) * (x - 2) * (x - 2);
  return x < 1 ? near : x < 2 ? far : Doubles{};
}

// sinc(x) sinc(x / 3). Calls of sin would take longer than the resize, so sinc(x / 3) comes from its series, which is
// right to 1e-8 here, and sinc(x) from sin 3t = 3 sin t - 4 sin³ t.
INLINE Doubles lanczos(Doubles x) {
  const Doubles t2 = x * x * (M_PI * M_PI / 9);
  Doubles sinc = Doubles{} + 1;
  UNROLL for (int n = 16; n > 0; n -= 2) sinc = 1 - sinc * (t2 * (1.0 / (n * (n + 1))));
  const Doubles sinc2 = sinc * sinc;
  return x * x < 9 ? sinc2 * (1 - sinc2 * t2 * (4.0 / 3)) : Doubles{};
}

// Output i is a sum over `taps` inputs from first[i], which all lie inside the image.
template <class Math>
struct Filter {
  int64_t taps = 1, groups = 1;
  std::vector<int32_t> first;
  std::vector<Weight> weights;  // `taps` for each output
  std::vector<double> shares;   // `groups` for each output: what each group's sum counts for, if there are several

  Filter(const Axis& axis, Method method, double one) : first(axis.outputs), one(one) {
    if (method.shape == Shape::kNearest) {
      pick_nearest(axis);
      return;
    }
    const double width = method.antialias ? std::max(axis.step(), 1.0) : 1.0, shrink = 1 / width;
    place(axis, width * method.radius());
    if (method.shape == Shape::kBilinear) {
      weigh(axis, [=](Doubles x, Doubles) { return magnitude(x) < width ? width - magnitude(x) : Doubles{}; });
    } else if (method.shape == Shape::kLanczos) {
      weigh(axis, [=](Doubles x, Doubles) { return lanczos(x * shrink); });
    } else if (method.antialias) {
      weigh(axis, [=](Doubles x, Doubles) { return cubic(x * shrink, -0.5); });
    } else {  // as in torch and OpenCV, a sharper cubic, for which the pixels at the edge are repeated
      weigh(axis, [last = double(axis.inputs - 1)](Doubles x, Doubles input) {
        const auto at = [=](double offset) { return cubic(x + offset, -0.75); };
        return at(0) + (input == 0 ? at(-1) + at(-2) : Doubles{}) + (input == last ? at(1) + at(2) : Doubles{});
      });
    }
  }

  int64_t group_taps(int64_t group) const { return std::min(Math::kGroupTaps, taps - group * Math::kGroupTaps); }

  // The inputs that the outputs from `begin` to `end` span.
  int64_t inputs_for(int64_t begin, int64_t end) const { return first[end - 1] + taps - first[begin]; }

 private:
  double one;  // what the weights add up to
  static constexpr int32_t kLargest = 65535;  // the weight that stands in for 2**16

  // Two taps, of which one counts, so that a plain bilinear resize's short cuts apply.
  void pick_nearest(const Axis& axis) {
    taps = std::min<int64_t>(2, axis.inputs);
    weights.resize(axis.outputs * taps);
    shares.resize(axis.outputs);
    // A running sum, since its rounding decides which pixel Pillow takes when two are equally near.
    double position = axis.step() / 2;
    for (int64_t i = -axis.skipped(); i < axis.outputs; ++i, position += axis.step()) {
      if (i < 0) continue;
      const int64_t nearest = std::min<int64_t>(position, axis.inputs - 1);
      first[i] = std::min(nearest, axis.inputs - taps);
      weights[i * taps + nearest - first[i]] = kLargest * 0x10001u;
    }
  }

  // The count of taps is that of the whole axis, crop or none, so that a crop changes no value.
  void place(const Axis& axis, double support) {
    const Axis whole = {axis.inputs, axis.resized, axis.resized};
    for (int64_t i = 0; i < axis.resized; ++i) {
      const double centre = whole.centre(i);
      const int32_t start = std::max(centre - support + 1, 0.0);
      taps = std::max(taps, std::min<int64_t>(std::ceil(centre + support), axis.inputs) - start);
      if (const int64_t kept = i - axis.skipped(); 0 <= kept && kept < axis.outputs) first[kept] = start;
    }
    for (int32_t& start : first) start = std::min<int64_t>(start, axis.inputs - taps);
    groups = ceil_div(taps, Math::kGroupTaps);
  }

  // `curve` takes the distance from the centre and the input's index. Each lane is another output.
  template <class Curve>
  void weigh(const Axis& axis, Curve curve) {
    const int64_t padded = ceil_div(axis.outputs, kDoubles) * kDoubles;
    weights.resize(padded * taps);
    shares.resize(padded * groups);
    for (int64_t i = 0; i < axis.outputs; i += kDoubles) {
      const int lanes = std::min<int64_t>(kDoubles, axis.outputs - i);
      Doubles start = {}, centre = {}, total = {};
      for (int lane = 0; lane < lanes; ++lane) {
        start[lane] = first[i + lane];
        centre[lane] = axis.centre(i + lane) - first[i + lane];
      }
      for (int64_t group = 0, from = 0; group < groups; ++group, from += Math::kGroupTaps) {
        const int count = group_taps(group);
        Doubles running[Math::kGroupTaps], sum = {}, size = {};
        for (int tap = 0; tap < count; ++tap) {
          const Doubles weight = curve(double(from + tap) - centre, double(from + tap) + start);
          running[tap] = sum += weight;
          size += magnitude(weight);
        }
        total += sum;
        // One group among several can add up to nothing, so it is scaled by the size of its weights.
        const Doubles share = groups == 1 ? sum : size;
        for (int lane = 0; lane < lanes; ++lane) shares[(i + lane) * groups + group] = share[lane];
        quantise(running, count, share > 0 ? one / share : Doubles{}, &weights[i * taps + from]);
      }
      for (int lane = 0; groups > 1 && lane < lanes; ++lane) {
        for (int64_t group = 0; group < groups; ++group) shares[(i + lane) * groups + group] /= total[lane];
      }
    }
  }

  // It rounds the running sums, so that no error builds up.
  void quantise(const Doubles* running, int count, Doubles unit, Weight* to) const {
    constexpr int32_t kLift = 1 << 16;  // so that truncation rounds negative sums down too
    const int64_t stride = taps;
    Integers before = Integers{} + kLift;
    for (int tap = 0; tap < count; ++tap) {
      const Integers after = __builtin_convertvector(running[tap] * unit + (kLift + 0.5), Integers);
      const Integers fractions = (after - before > kLargest ? Integers{} + kLargest : after - before) & 0xffff;
      const Integers doubled = fractions | fractions << 16;
      UNROLL for (int lane = 0; lane < kDoubles; ++lane) to[lane * stride + tap] = doubled[lane];
      before = after;
    }
  }
};

}  // namespace
