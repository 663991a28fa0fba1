// A tile's product in vector registers, by the format's own instructions.
#pragma once

#include ADVMASK_FORMAT

namespace advmask {
namespace {

class Multiplier {
 public:
  static constexpr int kRows = kTileRows;
  static constexpr Index kWordsReadPastEnd = 0;

  // Calls write(sums), with the sums as [rows][2].
  template <class Write>
  ADVMASK_INLINE void run(Index rows, const Word* x, const PanelHeader& panel, Index lines,
                          Upcoming upcoming, Write write) const {
    with_count<kRows>(rows, [&](auto height) {
      Bits sums[height.value][2];
      multiply_tile(x, panel, lines, upcoming, sums);
      write(sums);
    });
  }

 private:
  template <int Rows>
  __attribute__((noinline)) static void multiply_tile(const Word* x, const PanelHeader& panel,
                                                      Index lines, Upcoming upcoming,
                                                      Bits (&sums)[Rows][2]) {
    Format::multiply(x, panel.weights(), panel.start, lines, upcoming, sums);
  }
};

}  // namespace
}  // namespace advmask
