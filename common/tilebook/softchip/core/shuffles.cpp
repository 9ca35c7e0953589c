// The vector instructions that fill, copy and rearrange. They move bits, and compute nothing.
#include "core.h"

namespace chip {

static Span elements(const Tile &tile, int64_t first, int64_t count, Access access) {
    return touch(tile, first * size_of(tile), count * size_of(tile), access);
}

static void copy_elements(const Tile &dst, int64_t to, const Tile &src, int64_t from, int64_t count) {
    if (count <= 0) return;
    int size = size_of(dst);
    Span source = touch(src, from * size, count * size, Read);
    copy(touch(dst, to * size, count * size, Write), source, count * size);
}

static inline void copy_element(Span to, Span from, int size) {
    for (int i = 0; i < size; i++) to.data[i] = from.data[i], to.doubts[i] = from.doubts[i];
}

static void fill_row(const Tile &dst, int row, int count, Span value) {
    int size = size_of(dst);
    Span to = elements(dst, row_start(dst, row), count, Write);
    if (count > 0) copy_element(to, value, size);
    for (int done = 1; done < count; done *= 2) copy(to + done * size, to, std::min(done, count - done) * size);
}

void scribble(const Tile &scratch, int rows, int64_t pitch, int64_t length) {
    for (int r = 0; r < rows && length > 0; r++) spoil(touch(scratch, r * pitch, length, Write), length);
}

void move(const Tile &dst, const Tile &src) {  // by the smaller shape, in whole blocks
    Buffer buffer = dst.form->buffer;
    if (buffer == Buffer::Bias) return issue(MTE1), write_row(dst, 0, read_row(src, 0, src.cols));
    if (buffer == Buffer::Scaling) return issue(FIX), copy_elements(dst, 0, src, 0, src.cols);
    if (buffer != Buffer::Vec || src.form->buffer != buffer || dst.form->order != src.form->order)
        refuse("TMOV between a cube core and a vector core, or between layouts");
    issue(V);
    int count = round_up(std::min(dst.cols, src.cols), BLOCK / size_of(dst));
    for (int r = 0; r < std::min(dst.rows, src.rows); r++)
        copy_elements(dst, row_start(dst, r), src, row_start(src, r), count);
}

void fill(const Tile &dst, double value) {
    issue(V);
    require_whole_rows(dst, dst, true);
    Held element(size_of(dst));
    value = value == value ? value : NAN;
    encode(dst.form->type, &value, element.span(), 1);
    for (int r = 0; r < dst.rows; r++) fill_row(dst, r, dst.cols, element.span());
}

// The source's valid part, padded to the full width and to dst's valid rows.
void fill_pad(const Tile &dst, const Tile &src) {
    if (dst.form->buffer == Buffer::Mat) return pad_matrix(dst);
    issue(V);
    if (is_empty(dst)) return;
    require_whole_padding(dst, src);
    constexpr double NAMED[] = {0, 0, INFINITY, -INFINITY};
    double pad = uint64_t(dst.form->pad) < 4 ? NAMED[int(dst.form->pad)] : bit_cast<double>(dst.form->pad);
    for (int r = 0; r < std::max(dst.rows, src.rows); r++) {
        int kept = r < src.rows ? std::min(src.cols, dst.form->cols) : 0;
        copy_elements(dst, row_start(dst, r), src, row_start(src, r), kept);
        write(dst, row_start(dst, r) + kept, Row(dst.form->cols - kept, pad), Round::CAST_RINT, true);
    }
}

void count_from(const Tile &dst, double start, int step) {
    issue(S);
    Row values(std::max(dst.cols, 0));
    for (int i = 0; i < dst.cols; i++) values[i] = start + i * step;
    write_row(dst, 0, values);
}

void triangle(const Tile &dst, bool upper, int diagonal) {  // of ones, with the diagonal; zeros elsewhere
    issue(V);
    Row values(std::max(dst.cols, 0));
    for (int r = 0; r < dst.rows; r++) {
        for (int c = 0; c < dst.cols; c++) values[c] = upper ? c >= r + diagonal : c <= r + diagonal;
        write_row(dst, r, values);
    }
}

// By dst. Only a fixed column into a fixed tile one block wide is one vector instruction, in groups of 8 rows.
// Any other goes through the scalar unit, with two handshakes for each row.
void repeat_column(const Tile &dst, const Tile &src) {
    const Form &d = *dst.form, &s = *src.form;
    bool is_column = s.order == Order::Rows ? s.rows == 1 && s.cols == d.rows : s.cols == 1 && s.rows == d.rows;
    int size = size_of(dst);
    if (d.fixed && s.fixed && is_column && d.cols * size == BLOCK && (size == 2 || size == 4)) {
        issue(V);
        int rows = d.rows / 8 * 8;
        Held column(rows * size);
        copy(column.span(), elements(src, 0, rows, Read), rows * size);
        for (int r = 0; r < rows; r++) fill_row(dst, r, d.cols, column.span() + r * size);
        return;
    }
    Held value(size);
    for (int r = 0; r < dst.rows; r++) {
        handshake(V, S), issue(S);
        copy(value.span(), elements(src, row_start(src, r), 1, Read), size);
        handshake(S, V), issue(V);
        fill_row(dst, r, dst.cols, value.span());
    }
}

void repeat_row(const Tile &dst, const Tile &src) {  // by dst, in whole blocks
    issue(V);
    for (int r = 0; r < dst.rows && !is_empty(src); r++)
        copy_elements(dst, row_start(dst, r), src, 0, round_up(dst.cols, BLOCK / size_of(dst)));
}

// By src. Awkward pitches go through the scalar unit, and the others through `scratch` and then in whole blocks.
void transpose(const Tile &dst, const Tile &src, const Tile &scratch) {
    if (is_empty(src)) return;
    int size = size_of(src), length = src.rows * size, side = size == 1 ? 32 : 16;
    bool by_scalar_unit = dst.form->cols % side || src.form->cols * size % BLOCK;
    if (by_scalar_unit) handshake(V, S);
    issue(by_scalar_unit ? S : V);
    if (!by_scalar_unit) scribble(scratch, 1, 0, round_up(src.cols * size, BLOCK) * round_up(src.rows, side));
    Held turned(int64_t(src.cols) * length);
    for (int r = 0; r < src.rows; r++) {
        Span row = elements(src, row_start(src, r), src.cols, Read);
        for (int c = 0; c < src.cols; c++) copy_element(turned.span() + (c * length + r * size), row + c * size, size);
    }
    if (!by_scalar_unit && length % BLOCK) scribble(dst, src.cols, dst.form->cols * size, round_up(length, BLOCK));
    for (int c = 0; c < src.cols; c++)
        copy(elements(dst, row_start(dst, c), src.rows, Write), turned.span() + c * length, length);
    if (by_scalar_unit) handshake(S, V);
}

// By dst: `a` where the bit is set, and elsewhere from `others(row)`, whose elements lie `step` bytes apart.
template <class F>
static void choose(const Tile &dst, const Tile &mask, const Tile &a, const Tile &scratch, int step, F others) {
    issue(V);
    int size = size_of(dst);
    if (dst.rows > 0) scribble(scratch, 1, 0, BLOCK / size);
    for (int r = 0; r < dst.rows; r++) {
        Span bits = touch(mask, row_start(mask, r) * size_of(mask), (dst.cols + 7) / 8, Read);
        Span x = elements(a, row_start(a, r), dst.cols, Read), y = others(r);
        Span to = elements(dst, row_start(dst, r), dst.cols, Write);
        for (int c = 0; c < dst.cols; c++) {
            Doubt doubt = bits.doubts[c / 8];
            if (doubt >= UNUSED ? doubt >> c % 8 & 1 : doubt) spoil(to + c * size, size, blame(doubt));
            else copy_element(to + c * size, bits.data[c / 8] >> c % 8 & 1 ? x + c * size : y + c * step, size);
        }
    }
}

void select(const Tile &dst, const Tile &mask, const Tile &a, const Tile &b, const Tile &scratch) {
    choose(dst, mask, a, scratch, size_of(dst), [&](int r) { return elements(b, row_start(b, r), dst.cols, Read); });
}

void select_scalar(const Tile &dst, const Tile &mask, const Tile &a, double scalar, const Tile &scratch) {
    Held element(size_of(dst));
    scalar = scalar == scalar ? scalar : NAN;
    encode(dst.form->type, &scalar, element.span(), 1);
    choose(dst, mask, a, scratch, 0, [&](int) { return element.span(); });
}

void pick(Pick pattern, const Tile &dst, const Tile &src) {  // by src; what is picked is packed without gaps
    issue(V);
    int p = int(pattern), step = pattern == Pick::P1111 ? 1 : p < 2 ? 2 : 4, first = step == 4 ? p - 2 : p % step;
    int size = size_of(dst), count = (src.cols - first + step - 1) / step;
    for (int r = 0; r < src.rows; r++) {
        Span from = touch(src, row_start(src, r) * size, src.cols * size, Read);
        Span to = elements(dst, r * count, count, Write);
        for (int i = 0; i < count; i++) copy_element(to + i * size, from + (first + i * step) * size, size);
    }
}

// By dst. An index counts from src's start.
void gather(const Tile &dst, const Tile &src, const Tile &index, const Tile &scratch) {
    issue(V);
    if (size_of(dst) == 2) scribble(scratch, dst.rows, dst.form->cols * 4, dst.cols * 4);
    for (int r = 0; r < dst.rows; r++) {
        Row places = read_row(index, r, dst.cols);
        for (int c = 0; c < dst.cols; c++) {
            int64_t to = row_start(dst, r) + c;
            if (Doubt doubt = doubt_of(places[c])) spoil(elements(dst, to, 1, Write), size_of(dst), doubt);
            else copy_elements(dst, to, src, places[c], 1);
        }
    }
}

void scatter(const Tile &dst, const Tile &src, const Tile &index) {  // by index, which counts from dst's start
    issue(S);
    for (int r = 0; r < index.rows; r++) {
        Row places = read_row(index, r, index.cols);
        for (int c = 0; c < index.cols; c++) {
            if (doubt_of(places[c])) fault("unwritten", "it takes an index from bytes that nothing has written");
            copy_elements(dst, places[c], src, row_start(src, r) + c, 1);
        }
    }
}

}  // namespace chip
