// Sorting works on records of 8 bytes, largest first: a value, padded to 4 bytes, and its index.
#include "core.h"

namespace chip {

struct Record {
    char data[8];
    Doubt doubts[8];
    Span span() { return {data, doubts}; }
};
using Records = std::vector<Record>;

// The order is that of the bits, so that a negative NaN comes last and serves as padding.
static int32_t rank_of(const Record &record, int size) {
    uint32_t bits = 0;
    memcpy(&bits, record.data, size);
    bits <<= 32 - 8 * size;
    return bits >> 31 ? -int32_t(bits & INT32_MAX) : int32_t(bits);
}

static void sort_into(const Tile &dst, int64_t offset, Records records) {
    int size = size_of(dst);
    auto is_larger = [&](const Record &a, const Record &b) { return rank_of(a, size) > rank_of(b, size); };
    std::stable_sort(records.begin(), records.end(), is_larger);
    Doubt doubt = 0;  // an undefined value could come anywhere
    for (const Record &record : records) doubt = doubt ?: blame(any_of(record.doubts, size));
    Span to = touch(dst, offset, records.size() * 8, Write);
    for (size_t i = 0; i < records.size(); i++) copy(to + i * 8, records[i].span(), 8);
    if (doubt) std::fill_n(to.doubts, records.size() * 8, doubt);
}

static void append(Records &records, const Tile &tile, int64_t offset, int64_t length) {
    Span from = touch(tile, offset, length, Read);
    for (int64_t at = 0; at + 8 <= length; at += 8) copy(records.emplace_back().span(), from + at, 8);
}

// Sorts each group of 32 values. It goes by dst's rows and src's columns.
void sort_32(const Tile &dst, const Tile &src, const Tile &index, const Tile &scratch) {
    issue(V);
    int size = size_of(src);
    if (src.cols % 32) scribble(scratch, 1, 0, (src.cols > 255 * 32 ? 32 : round_up(src.cols, 32)) * size);
    Record padding = {};
    memset(padding.data, 0xff, size), spoil(padding.span() + 4, 4);
    for (int r = 0; r < dst.rows; r++) {
        Span values = touch(src, row_start(src, r) * size, src.cols * size, Read);
        Span indices = touch(index, row_start(index, index.rows == 1 ? 0 : r) * 4, src.cols * 4, Read);
        for (int start = 0; start < src.cols; start += 32) {
            Records group(32, padding);
            for (int c = start; c < std::min(start + 32, src.cols); c++) {
                copy(group[c - start].span(), values + c * size, size);
                copy(group[c - start].span() + 4, indices + c * 4, 4);
            }
            sort_into(dst, row_start(dst, r) * size + start * 8, group);
        }
    }
}

void merge_runs(const Tile &dst, const Tile &src, int run) {  // each four runs of `run` elements become one
    issue(V);
    int64_t length = 4 * run * size_of(src);
    for (int i = 0; i < src.cols / (4 * run); i++) {
        Records records;
        append(records, src, i * length, length);
        sort_into(dst, i * length, records);
    }
}

void merge_lists(const Tile &dst, const Tile &scratch, const Tile *lists, int count) {  // dst gets the head of the whole
    issue(V);
    Records records;
    for (int i = 0; i < count; i++) append(records, lists[i], 0, lists[i].cols * size_of(dst));
    sort_into(scratch, 0, records);
    int64_t length = round_up(dst.cols * size_of(dst), BLOCK);
    Span head = touch(scratch, 0, length, Read);
    copy(touch(dst, 0, length, Write), head, length);
}

}  // namespace chip
