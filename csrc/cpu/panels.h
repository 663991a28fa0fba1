// Small matrices in scratch memory, stored as panels of kPanel columns: [panel][row][kPanel].
// A product then reads its right side in one contiguous run, whatever the caller's strides were.
#pragma once

#include "lookahead.h"
#include "tile.h"

namespace advmask {
namespace {

struct Panels {
  float* data;
  Index rows;  // the capacity of a panel

  float* at(Index row, std::uint64_t column) const {
    return data + (column / kPanel * rows + row) * kPanel + column % kPanel;
  }
};

template <int Rows, int Vectors, bool TransposeA>
void multiply_tile(Panels a, Index first, const float* b, Index depth, float* c, bool accumulate) {
  Tile<Rows, Vectors> tile;
  if constexpr (TransposeA) {
    const float* left = a.at(0, first);
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k) tile.step(left + k * kPanel, 1, b + k * kPanel);
  } else {
    for (Index start = 0; start < depth; start += kPanel) {
      const float *left = a.at(first, start), *right = b + start * kPanel;
      const Index steps = smaller(kPanel, depth - start);
#pragma GCC unroll 2
      for (Index k = 0; k < steps; ++k) tile.step(left + k, kPanel, right + k * kPanel);
    }
  }
  if (accumulate) {
    tile.finish([&](int row, Index column, Vec sum) {
      store(c + row * kPanel + column, sum + load(c + row * kPanel + column));
    });
  } else {
    tile.finish([&](int row, Index column, Vec sum) { store(c + row * kPanel + column, sum); });
  }
}

// c[rows, columns] (+)= a b, or aᵀ b. Columns are computed in whole vectors.
template <bool TransposeA>
void multiply_panels(Panels a, Panels b, Panels c, Index rows, Index columns, Index depth,
                     Lookahead& ahead, bool accumulate = false) {
  const Index band = TransposeA ? kPanel : rows;  // a tile of aᵀ must stay inside one panel of a
  for (Index column = 0; column < columns; column += kPanel) {
    for (Index top = 0; top < rows; top += band) {
      for_row_tiles(smaller(band, rows - top), [&](Index first, Index count) {
        ahead.advance();
        with_count<kTileRows>(count, [&](auto height) {
          with_count<2>(ceil_div(columns - column, kLanes), [&](auto vectors) {
            multiply_tile<height.value, vectors.value, TransposeA>(
                a, top + first, b.at(0, column), depth, c.at(top + first, column), accumulate);
          });
        });
      });
    }
  }
}

// Copies a row in, with zeros up to a whole vector.
ADVMASK_INLINE void pack_row(const float* from, Index width, Panels to, Index row) {
  for_vectors(width, [&](Index i, Index lanes) { store(to.at(row, i), load(from + i, lanes)); });
}

ADVMASK_INLINE void unpack_row(Panels from, Index row, float factor, float* to, Index width) {
  for_vectors(width,
              [&](Index i, Index lanes) { store(to + i, factor * load(from.at(row, i)), lanes); });
}

// to = fromᵀ, in blocks of 4 × 4: both sizes are rounded up to that.
inline void transpose(Panels from, Index rows, Index columns, Panels to) {
  typedef float Quad __attribute__((vector_size(16), may_alias));
  constexpr Index kDown = kPanel / 4;
  for (Index row = 0; row < rows; row += 4) {
    for (Index column = 0; column < columns; column += 4) {
      const Quad* in = reinterpret_cast<const Quad*>(from.at(row, column));
      Quad* out = reinterpret_cast<Quad*>(to.at(column, row));
      const Quad a = in[0], b = in[kDown], c = in[2 * kDown], d = in[3 * kDown];
      const Quad ab0 = {a[0], b[0], a[1], b[1]}, ab2 = {a[2], b[2], a[3], b[3]};
      const Quad cd0 = {c[0], d[0], c[1], d[1]}, cd2 = {c[2], d[2], c[3], d[3]};
      out[0] = Quad{ab0[0], ab0[1], cd0[0], cd0[1]};
      out[kDown] = Quad{ab0[2], ab0[3], cd0[2], cd0[3]};
      out[2 * kDown] = Quad{ab2[0], ab2[1], cd2[0], cd2[1]};
      out[3 * kDown] = Quad{ab2[2], ab2[3], cd2[2], cd2[3]};
    }
  }
}

}  // namespace
}  // namespace advmask
