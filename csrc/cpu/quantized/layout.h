// The layouts that the number formats share. A word is the 32 bits that one lane multiplies and
// adds in one step: four int8 values or two bfloat16.
//
// Weights are [panel][step][kPanel] words, each panel behind a header. A tile of x is
// [line][row][kLineSteps] words. The order of a line's values is the format's own affair, since
// weights and x are packed by the same code.
#pragma once

#include "../intrinsics.h"
#include "../shuffles.h"
#include "../tile.h"
#include "api.h"

namespace advmask {
namespace {

typedef std::uint32_t Word __attribute__((may_alias));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr Index kLineSteps = 16;  // a cache line

struct PanelHeader {
  float scales[kPanel], bias[kPanel];
  Word start[kPanel];  // what each column's sum starts from

  const Word* weights() const { return reinterpret_cast<const Word*>(this + 1); }
};

ADVMASK_INLINE Bits load_words(const Word* from) { return *reinterpret_cast<const Words*>(from); }
ADVMASK_INLINE void store_words(Word* to, Bits x) { *reinterpret_cast<Words*>(to) = x; }

// Calls body(line number, its values) along a row, with zeros past its end.
template <Index LineValues, class Body>
ADVMASK_INLINE void for_lines(const float* x, Index depth, Body body) {
  Index line = 0;
  for (; (line + 1) * LineValues <= depth; ++line) body(line, x + line * LineValues);
  if (line * LineValues == depth) return;
  float last[LineValues] = {};
  __builtin_memcpy(last, x + line * LineValues, (depth - line * LineValues) * sizeof(float));
  body(line, last);
}

// Asks for the next panel's weights, a little at each step.
struct Upcoming {
  const char* next;
  Index stride;

  ADVMASK_INLINE void fetch() { __builtin_prefetch(next, 0, 2), next += stride; }
};

// sums[row] = start + the tile's rows times a panel, with add(sum, x, weights) as each step.
template <int Rows, class Add>
ADVMASK_INLINE void multiply_words(const Word* x, const Word* weights, const Word* start,
                                   Index lines, Upcoming upcoming, Bits (&sums)[Rows][2], Add add) {
  Bits own[Rows][2];
#pragma GCC unroll 12
  for (auto& row : own) row[0] = load_words(start), row[1] = load_words(start + kLanes);
  for (; lines > 0; --lines, x += Rows * kLineSteps) {
#pragma GCC unroll 4
    for (Index step = 0; step < kLineSteps; ++step, weights += kPanel) {
      upcoming.fetch();
      const Bits left = load_words(weights), right = load_words(weights + kLanes);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const Bits word = Bits{} + x[row * kLineSteps + step];
        add(own[row][0], word, left), add(own[row][1], word, right);
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) sums[row][0] = own[row][0], sums[row][1] = own[row][1];
}

}  // namespace
}  // namespace advmask
