// Where the largest or smallest element is. Of equal ones, the first wins.
#include "core.h"

namespace chip {

static bool beats(Op op, double x, double best) { return op == Op::Max ? x > best : x < best; }

void find(Op op, bool along_rows, const Tile *values, const Tile &places, const Tile &src) {  // by src
    issue(V);
    if (is_empty(src)) return;
    int count = along_rows ? src.rows : src.cols;
    Row best(count), at(count);
    for (int r = 0; r < src.rows; r++) {
        Row row = read_row(src, r, src.cols);
        for (int c = 0; c < src.cols; c++) {
            int line = along_rows ? r : c, place = along_rows ? c : r;
            if (doubt_of(row[c])) best[line] = at[line] = row[c];
            else if (!place || beats(op, row[c], best[line])) best[line] = row[c], at[line] = place;
        }
    }
    auto put = [&](const Tile &dst, const Row &results) {
        if (!along_rows) return write_row(dst, 0, results);
        for (int r = 0; r < count; r++) write_row(dst, r, {results[r]});
    };
    put(places, at);
    if (values) put(*values, best);
}

// Joins the results of two tiles, by `values`. Where `b` falls short of that shape, `a` wins.
void keep_better(Op op, const Tile &values, const Tile &a, const Tile &b, const Tile &places, const Tile &a_places,
                 const Tile &b_places) {
    issue(V);
    for (int r = 0; r < values.rows; r++) {
        int shared = r < b.rows ? std::min(b.cols, values.cols) : 0;
        Row best = read_row(a, r, values.cols), at = read_row(a_places, r, values.cols);
        Row others = read_row(b, r, shared), others_at = read_row(b_places, r, shared);
        for (int c = 0; c < shared; c++)
            if (doubt_of(others[c]) || beats(op, others[c], best[c])) best[c] = others[c], at[c] = others_at[c];
        write_row(values, r, best), write_row(places, r, at);
    }
}

}  // namespace chip
