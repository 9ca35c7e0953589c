// A vector instruction repeats over 256 bytes at a time. Its count of repeats, and its step between them in blocks,
// have 8 bits each. pto-isa splits most tiles to suit, but in the few below it silently leaves elements out.
#include "core.h"

namespace chip {

constexpr int MOST_REPEATS = 255, LONGEST_STEP = 255 * BLOCK;

// For an operation on one tile, with or without a scalar.
void require_whole_rows(const Tile &dst, const Tile &src, bool has_scalar) {
    const Form &d = *dst.form, &s = *src.form;
    int size = size_of(dst), repeat = 256 / size;
    bool is_dense = !has_scalar && d.rows == s.rows && d.cols == s.cols && (dst.cols == d.cols || dst.rows == 1);
    if (is_empty(dst) || is_dense || (d.fixed && s.fixed) || (d.rows == 1 && s.rows == 1)) return;

    int height = has_scalar ? std::max(d.rows, s.rows) : d.rows;
    if (height <= d.cols / repeat) {  // it goes row by row
        if (dst.cols % repeat == 0 && dst.cols / repeat > MOST_REPEATS)
            fault("limit", "its rows take " + std::to_string(dst.cols * size) + " bytes, and in a tile of several rows "
                           "the chip reaches only 65,280");
        return;
    }
    bool can_step = std::max(d.cols, s.cols) * size <= LONGEST_STEP && (has_scalar || s.rows <= MOST_REPEATS);
    if (!can_step && d.rows <= repeat && dst.cols > repeat)
        fault("limit", "its operand is a slice of a tile of [" + std::to_string(s.rows) + ", " +
                           std::to_string(s.cols) +
                           "], and the chip then computes only the first 256 bytes of each row");
}

// For an operation with one row for all. In a tile of fixed width, each row is one repeat.
void require_short_steps(const Tile &dst, const Tile &src) {
    int pitch = std::max(dst.form->cols, src.form->cols) * size_of(dst);
    if (dst.form->fixed && dst.rows > 1 && (dst.rows > MOST_REPEATS || pitch > LONGEST_STEP))
        fault("limit", "it spreads a row over " + std::to_string(dst.rows) + " rows of " + std::to_string(pitch) +
                           " bytes, and the chip can take 255 rows of 8,160");
}

// For the padding in the block where each valid row ends.
void require_whole_padding(const Tile &dst, const Tile &src) {
    if (size_of(src) == 1) {
        if (src.cols > BLOCK && !ISA_9_1) fault("limit", "it pads rows of over 32 one-byte elements, which the chip cannot");
        return;
    }
    bool overruns = src.rows < MOST_REPEATS && MOST_REPEATS + 1 + src.rows > dst.form->rows;
    if (src.form->rows > MOST_REPEATS && src.cols * size_of(src) % BLOCK && (overruns || src.rows > 2 * MOST_REPEATS))
        fault("limit", "it pads " + std::to_string(src.rows) + " rows of a tile of over 255, and the chip loses count");
}

}  // namespace chip
