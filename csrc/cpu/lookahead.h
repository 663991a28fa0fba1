// A short head spends as long waiting for its rows as multiplying them, and their stride defeats
// the processor's own prefetcher. This asks for rows that are needed soon, a few at each tile of
// arithmetic, so that the two overlap.
#pragma once

#include "simd.h"

namespace advmask {
namespace {

class Lookahead {
 public:
  void add(const float* first_row, Index rows, Index stride) {
    if (rows > 0) runs_[count_++] = {first_row, rows, stride}, total_ += rows;
  }

  void spread_over(Index tiles, Index width) {
    pace_ = tiles > 0 ? ceil_div(total_, tiles) : 0;
    width_ = width;
  }

  ADVMASK_INLINE void advance() {
    constexpr Index kLine = 16;
    for (Index left = pace_; left > 0 && next_ < count_; --left) {
      Run& run = runs_[next_];
      for (Index i = 0; i < width_; i += kLine) __builtin_prefetch(run.row + i, 0, 2);
      run.row += run.stride;
      next_ += --run.rows == 0;
    }
  }

 private:
  struct Run {
    const float* row;
    Index rows, stride;
  } runs_[8];
  Index count_ = 0, next_ = 0, total_ = 0, pace_ = 0, width_ = 0;
};

}  // namespace
}  // namespace advmask
