// Small matrices in scratch memory, stored as panels of kPanel columns: [panel][row][kPanel].
// A product then reads its right side in one contiguous run, whatever the caller's strides were.
#pragma once

#include "../elements.h"
#include "../shuffles.h"
#include "../tile.h"
#include "lookahead.h"

namespace advmask {
namespace {

struct Panels {
  float* data;
  Index rows;  // the capacity of a panel

  ADVMASK_INLINE float* at(Index row, std::uint64_t column) const {
    return data + row * kPanel + column / kPanel * kPanel * rows + column % kPanel;
  }

  // The part from this corner on. The column must start a panel.
  ADVMASK_INLINE Panels from(Index row, Index column = 0) const { return {at(row, column), rows}; }

  void clear(Index height, Index width) const {
    for (Index i = 0; height > 0 && i < width; i += kPanel) fill_zeros(at(0, i), height * kPanel);
  }
};

// Hands out consecutive cache lines of one allocation.
struct Arena {
  std::uintptr_t next;

  template <class T>
  T* take(Index count) {
    T* taken = reinterpret_cast<T*>(next);
    next += round_up(count * sizeof(T), kLineBytes);
    return taken;
  }

  Panels panels(Index rows, Index columns) {
    rows |= 1;  // odd, so that panels fall in different cache sets
    return {take<float>(rows * round_up(columns, kPanel)), rows};
  }
};

// Calls lay_out(arena) once to measure, and again on this thread's scratch memory.
template <class LayOut>
void in_scratch(LayOut lay_out) {
  Arena measure = {0};
  lay_out(measure);
  Arena arena = {reinterpret_cast<std::uintptr_t>(scratch(measure.next))};
  lay_out(arena);
}

template <int Rows, int Vectors, bool TransposeA>
__attribute__((noinline)) void multiply_tile(const float* a, Index a_panel_stride, const float* b,
                                             Index depth, float* c, bool accumulate,
                                             Lookahead& ahead) {
  constexpr Index kSteps = kLanes == 16 ? 4 : 8, kDown = TransposeA ? 1 : kPanel, kAlong = TransposeA ? kPanel : 1;
  Prefetches prefetches = ahead.take(Rows * depth);
  Tile<Rows, Vectors> tile;
  Index k = 0;
  for (; k + kSteps <= depth; k += kSteps) {
    prefetches.issue_one();
#pragma GCC unroll 4
    for (Index i = 0; i < kSteps; ++i) tile.step(a + i * kAlong, kDown, b + i * kPanel);
    a += kSteps * kAlong, b += kSteps * kPanel;
    if (!TransposeA && (k + kSteps) % kPanel == 0) a += a_panel_stride - kPanel;
  }
#pragma GCC unroll 1
  for (; k < depth; ++k, a += kAlong, b += kPanel) tile.step(a, kDown, b);
  prefetches.issue_rest();
  if (accumulate) {
    tile.finish([&](int row, Index column, Vec sum) {
      store(c + row * kPanel + column, sum + load(c + row * kPanel + column));
    });
  } else {
    tile.finish([&](int row, Index column, Vec sum) { store(c + row * kPanel + column, sum); });
  }
}

// c[rows, columns] (+)= a b, or aᵀ b with `rows` inside one panel of a. Columns are computed in
// whole vectors.
template <bool TransposeA>
__attribute__((noinline)) void multiply_panels(Panels a, Panels b, Panels c, Index rows,
                                               Index columns, Index depth, Lookahead& ahead,
                                               bool accumulate = false) {
  for (Index column = 0; column < columns; column += kPanel) {
    for_row_tiles(rows, [&](Index first, Index count) ADVMASK_LAMBDA {
      const float* left = a.data + (TransposeA ? first : first * kPanel);
      with_count<kTileRows>(count, [&](auto height) ADVMASK_LAMBDA {
        with_count<2>(ceil_div(columns - column, kLanes), [&](auto vectors) ADVMASK_LAMBDA {
          multiply_tile<height.value, vectors.value, TransposeA>(
              left, a.rows * kPanel, b.at(0, column), depth, c.at(first, column), accumulate,
              ahead);
        });
      });
    });
  }
}

// Copies a row in, with zeros up to a whole vector.
ADVMASK_INLINE void pack_row(Row from, Index width, float factor, Panels to, Index row) {
  from.read(width, [&](Index i, Vec x) ADVMASK_LAMBDA { store(to.at(row, i), factor * x); });
}

ADVMASK_INLINE void unpack_row(Panels from, Index row, float factor, Row to, Index width) {
  to.fill(width, [&](Index i, Index) ADVMASK_LAMBDA { return factor * load(from.at(row, i)); });
}

// to[:, column + i] = from[column + i, :] for kLanes rows, and whole vectors of their width.
inline void transpose_rows(Panels from, Index width, Panels to, Index column) {
  for (Index start = 0; start < width; start += kLanes) {
    const float* in = from.at(column, start);
    float* out = to.at(start, column);
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load(in + i * kPanel);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(out + i * kPanel, square[i]);
  }
}

}  // namespace
}  // namespace advmask
