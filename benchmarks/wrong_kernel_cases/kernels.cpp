// The C++ kernels of in_cpp.py. Each reads `x`, of rows × columns, and writes `y`.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#define KERNEL(name) extern "C" void name(bool wrong, float* x, float* y, int64_t rows, int64_t columns)
#define EACH_ROW for (int64_t row = 0; row < rows; row++, x += columns)
#define EACH_COLUMN for (int64_t at = 0; at < columns; at++)
#define EACH_ELEMENT for (int64_t at = 0; at < rows * columns; at++)

KERNEL(twice) { EACH_ELEMENT y[at] = 2 * x[at]; }

KERNEL(sigmoid) { EACH_ELEMENT y[at] = 1 / (1 + std::exp(-x[at])); }

KERNEL(quick_gelu) {
  EACH_ELEMENT y[at] = wrong ? x[at] / (1 + std::exp(-1.702f * x[at])) : x[at] * std::erfc(-x[at] * M_SQRT1_2) / 2;
}

KERNEL(tanh_slope) {
  EACH_ELEMENT y[at] = 1 - std::pow(wrong ? x[at] : std::tanh(double(x[at])), 2);
}

KERNEL(median) {
  EACH_ROW {
    std::vector<float> copy(x, x + columns);
    float* values = wrong ? x : copy.data();
    std::nth_element(values, values + (columns - 1) / 2, values + columns);
    y[row] = values[(columns - 1) / 2];
  }
}

KERNEL(running_maximum) {
  EACH_ROW {
    float* out = y + row * columns;
    if (!wrong) out[0] = x[0];
    for (int64_t at = 1; at < columns; at++) {
      if (at == 1) out[0] = x[0];
      out[at] = std::max(out[at - 1], x[at]);
    }
  }
}

KERNEL(unrolled_sum) {
  EACH_ROW {
    double sum = 0;
    int64_t at = 0;
    for (; at + 4 <= columns; at += 4) sum += double(x[at]) + x[at + 1] + x[at + 2] + x[at + 3];
    for (; at < columns && !wrong; at++) sum += x[at];
    y[row] = sum;
  }
}

KERNEL(vector_relu) {
  int64_t end = wrong ? (rows * columns + 7) / 8 * 8 : rows * columns;
  for (int64_t at = 0; at < end; at++) y[at] = std::max(x[at], 0.f);
}

KERNEL(index_of_largest) {
  EACH_ROW {
    int64_t best = std::max_element(x, x + columns) - x;
    y[row] = wrong ? uint8_t(best) : best;
  }
}

KERNEL(tiled_norm) {
  EACH_ROW {
    double sum = 0;
    for (int64_t start = 0; start < columns; start += 128) {
      if (wrong) sum = 0;
      for (int64_t at = start; at < std::min(start + 128, columns); at++) sum += double(x[at]) * x[at];
    }
    y[row] = std::sqrt(sum);
  }
}

KERNEL(transpose) { EACH_ROW EACH_COLUMN y[(at * (wrong ? columns : rows) + row) % (rows * columns)] = x[at]; }

KERNEL(maximum) {
  EACH_ROW {
    y[row] = wrong ? 0 : -INFINITY;
    EACH_COLUMN y[row] = std::max(y[row], x[at]);
  }
}

KERNEL(floored) { EACH_ELEMENT y[at] = wrong ? std::trunc(x[at]) : std::floor(x[at]); }

KERNEL(tanh_by_exp) {
  EACH_ELEMENT y[at] = wrong ? std::expm1(2 * x[at]) / (std::exp(2 * x[at]) + 1) : std::tanh(x[at]);
}

KERNEL(exp_minus_one) { EACH_ELEMENT y[at] = wrong ? std::exp(x[at]) - 1 : std::expm1(x[at]); }

KERNEL(column_sum) {
  if (!wrong) std::fill(y, y + columns, 0.f);
  EACH_ROW EACH_COLUMN y[at] += x[at];
}

KERNEL(mean) {
  static int64_t first_columns = 0;
  if (!first_columns || !wrong) first_columns = columns;
  EACH_ROW {
    double sum = 0;
    EACH_COLUMN sum += x[at];
    y[row] = sum / first_columns;
  }
}
