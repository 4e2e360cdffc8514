// Pieces of work, shared among threads that may not be equally fast.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "resize_vectors.h"

namespace {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Each thread works through a range of its own, from the front. One that has finished takes the back of another's.
class Shares {
 public:
  // Pieces are taken `grain` at a time. Starting elsewhere costs a thread as much as `start_cost` of them.
  Shares(int64_t pieces, int64_t threads, int64_t grain, int64_t start_cost)
      : shares(threads), grain(grain), start_cost(start_cost) {
    for (int64_t t = 0; t < threads; ++t) shares[t].left = {pieces * t / threads, pieces * (t + 1) / threads};
  }

  // The thread's next pieces, or none when it is done.
  Range next(int64_t thread) {
    Share& own = shares[thread];
    if (const Range pieces = take_front(own); pieces.size()) return pieces;
    for (size_t offset = 1; offset < shares.size(); ++offset) {
      if (const Range taken = take_back(shares[(thread + offset) % shares.size()]); taken.size()) {
        const std::lock_guard<std::mutex> lock(own.mutex);
        const int64_t middle = std::min(taken.begin + grain, taken.end);
        own.left = {middle, taken.end};
        return {taken.begin, middle};
      }
    }
    return {};
  }

 private:
  struct alignas(kCacheLine) Share {
    std::mutex mutex;
    Range left;
  };
  std::vector<Share> shares;
  const int64_t grain, start_cost;

  Range take_front(Share& share) const {
    const std::lock_guard<std::mutex> lock(share.mutex);
    const int64_t begin = share.left.begin;
    share.left.begin = std::min(begin + grain, share.left.end);
    return {begin, share.left.begin};
  }

  Range take_back(Share& share) const {
    const std::lock_guard<std::mutex> lock(share.mutex);
    const int64_t end = share.left.end, count = (share.left.size() - start_cost + 1) / 2;
    if (count < std::max<int64_t>(start_cost / 2, 1)) return {};
    share.left.end -= count;
    return {share.left.end, end};
  }
};

}  // namespace
