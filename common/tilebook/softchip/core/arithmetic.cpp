// The vector instructions that compute. Each goes by one operand's valid shape and ignores the others', as on the chip.
#include "core.h"

namespace chip {

// The chip has no remainder. It takes these four steps, each rounded to fp32, for int32 too.
static double remainder_in_steps(float a, float b, Round mode) {
    volatile float product = float(to_integer(a / b, mode)) * b;  // volatile, so that no FMA skips its rounding
    return a - product;
}

// a = op(a, b), before rounding.
static void apply(Op op, Type type, Row &a, const Row &b) {
    auto each = [&](auto f) { for (size_t i = 0, n = a.size(); i < n; i++) a[i] = f(a[i], b[i]); };
    auto whole = [&](auto f) {
        each([&](double x, double y) { return x != x ? x : y != y ? y : double(f(int64_t(x), int64_t(y))); });
    };
    switch (op) {
        case Op::Add: return each([](double x, double y) { return x + y; });
        case Op::Sub: return each([](double x, double y) { return x - y; });
        case Op::Mul:
            if (!is_float(type)) return whole([](int64_t x, int64_t y) { return int32_t(uint64_t(x) * y); });
            return each([](double x, double y) { return x * y; });
        case Op::Div:
            if (!is_float(type)) return whole([](int64_t x, int64_t y) { return y ? x / y : -1; });
            return each([](double x, double y) { return x / y; });
        case Op::Max: return each([](double x, double y) { return (x != x) | (x > y) ? x : y; });
        case Op::Min: return each([](double x, double y) { return (x != x) | (x < y) ? x : y; });
        case Op::Remainder: return each([](double x, double y) { return remainder_in_steps(x, y, Round::CAST_FLOOR); });
        case Op::Fmod: return each([](double x, double y) { return remainder_in_steps(x, y, Round::CAST_TRUNC); });
        case Op::LeakyRelu: return each([](double x, double y) { return x > 0 ? x : x * y; });
        case Op::Shl: return whole([](int64_t x, int64_t y) { return uint64_t(y) < 32 ? int32_t(uint64_t(x) << y) : 0; });
        case Op::Shr: return whole([](int64_t x, int64_t y) { return x >> std::min<uint64_t>(y, 63); });
        case Op::Abs: return each([](double x, double) { return std::fabs(x); });
        case Op::Exp: return each([](double x, double) { return x != x ? x : std::exp(float(x)); });
        case Op::Log: return each([](double x, double) { return x != x ? x : std::log(x); });
        case Op::Sqrt: return each([](double x, double) { return std::sqrt(x); });
        case Op::Rsqrt: return each([](double x, double) { return 1 / std::sqrt(x); });
        case Op::Recip: return each([](double x, double) { return 1 / x; });
        case Op::And: return whole([](int64_t x, int64_t y) { return x & y; });
        case Op::Or: return whole([](int64_t x, int64_t y) { return x | y; });
        case Op::Xor: return whole([](int64_t x, int64_t y) { return x ^ y; });
        case Op::Not: return whole([](int64_t x, int64_t) { return ~x; });
    }
}

static void combine(Op op, const Tile &dst, int row, Row a, const Row &b) {
    apply(op, dst.form->type, a, b);
    write_row(dst, row, a);
}

// A tile as `op` sees it: a bitwise operation takes floats for integers.
struct Operand : Tile {
    Form seen;
    Operand(Op op, const Tile &tile) : Tile(tile), seen(*tile.form) {
        if (op >= Op::And && is_float(seen.type)) seen.type = seen.type == Type::F32 ? Type::U32 : Type::U16;
        form = &seen;
    }
};

static void require_same_shape(bool same) {
    if (!same) fault("shapes", "its operands' valid shapes differ, and the chip then skips the instruction");
}

// A double cannot hold every int64. These keep all that a cast to int32 or fp32 needs.
static void make_exact(Row &values, Span from, Type to, bool saturate) {
    for (size_t i = 0; i < values.size(); i++) {
        int64_t x = ((const int64_t *)from.data)[i];
        if (std::fabs(values[i]) >= 0x1p53)
            values[i] = is_float(to) ? (x & ~0x7ff) | (x & 0x7ff ? 0x800 : 0) : saturate ? x : int32_t(x);
    }
}

void convert(const Tile &dst, const Tile &src, Round mode, bool saturate) {  // by dst
    issue(V);
    Type from = src.form->type, to = dst.form->type;
    bool has_mode = mode != Round::CAST_NONE && (mode != Round::CAST_ODD || (from == Type::F32 && to == Type::F16));
    if (!has_mode) mode = is_float(to) ? Round::CAST_RINT : Round::CAST_TRUNC;
    bool may_wrap = size_of(to) <= 2 || from == Type::I64;
    for (int r = 0; r < dst.rows; r++) {
        Row values = read_row(src, r, dst.cols);
        if (from == Type::I64) make_exact(values, touch(src, row_start(src, r) * 8, dst.cols * 8, Read), to, saturate);
        if (from == to) for (double &x : values) x = to_integer(x, mode);
        write(dst, row_start(dst, r), values, from == to ? Round::CAST_RINT : mode, saturate || !may_wrap);
    }
}

void unary(Op op, const Tile &dst, const Tile &src) {  // by dst
    issue(V);
    Operand to(op, dst), from(op, src);
    Row unused(std::max(dst.cols, 0));
    for (int r = 0; r < dst.rows; r++) combine(op, to, r, read_row(from, r, dst.cols), unused);
}

void binary(Op op, const Tile &dst, const Tile &a, const Tile &b) {  // by dst
    issue(V);
    Operand to(op, dst), left(op, a), right(op, b);
    for (int r = 0; r < dst.rows; r++) combine(op, to, r, read_row(left, r, dst.cols), read_row(right, r, dst.cols));
}

void with_scalar(Op op, const Tile &dst, const Tile &src, double scalar) {  // by dst
    Type type = dst.form->type;
    bool by_scalar_unit = op == Op::Div && !is_float(type);
    if (is_empty(dst)) return;
    if (op == Op::Add || op == Op::Mul || op == Op::Div || op == Op::Min) require_same_shape(same_shape(dst, src));
    if (op == Op::Div && is_float(type) && dst.address == src.address) {  // in place, it multiplies by the reciprocal
        op = Op::Mul, scalar = 1 / float(scalar);
        if (type != Type::F32) scalar = widen(type, narrow(type, scalar));
    }
    if (by_scalar_unit) handshake(V, S);
    issue(by_scalar_unit ? S : V);
    Row scalars(dst.cols, scalar == scalar ? scalar : NAN);
    for (int r = 0; r < dst.rows; r++) combine(op, dst, r, read_row(src, r, dst.cols), scalars);
    if (by_scalar_unit) handshake(S, V);
}

// By dst. `b` is the column if `a` has dst's valid shape, and otherwise `a` is. A row-major column is one whole block
// for each row, whatever its type says, and that block is repeated along the row.
void with_column(Op op, const Tile &dst, const Tile &a, const Tile &b) {
    issue(V);
    if (is_empty(dst)) return;
    bool b_is_column = same_shape(a, dst);
    const Tile &full = b_is_column ? a : b, &column = b_is_column ? b : a;
    int period = column.form->order == Order::Rows ? BLOCK / size_of(dst) : 1;
    Row blocks = read(column, 0, dst.rows * period), spread(dst.cols);
    for (int r = 0; r < dst.rows; r++) {
        for (int c = 0; c < dst.cols; c++) spread[c] = blocks[r * period + (c & (period - 1))];
        if (b_is_column) combine(op, dst, r, read_row(full, r, dst.cols), spread);
        else combine(op, dst, r, spread, read_row(full, r, dst.cols));
    }
}

void with_row(Op op, const Tile &dst, const Tile &a, const Tile &row) {  // by dst
    issue(V);
    for (int r = 0; r < dst.rows; r++) combine(op, dst, r, read_row(a, r, dst.cols), read_row(row, 0, dst.cols));
}

// One operand has dst's valid shape. Where the other falls short of it, the first is copied.
void partial(Op op, const Tile &dst, const Tile &a, const Tile &b) {
    issue(V);
    if (is_empty(dst)) return;
    require_same_shape(same_shape(a, dst) || same_shape(b, dst));
    const Tile &full = same_shape(a, dst) ? a : b, &part = same_shape(a, dst) ? b : a;
    for (int r = 0; r < dst.rows; r++) {
        Row values = read_row(full, r, dst.cols);
        Row head = read_row(part, r, r < part.rows ? std::min(part.cols, dst.cols) : 0);
        apply(op, dst.form->type, head, values);
        std::copy(head.begin(), head.end(), values.begin());
        write_row(dst, r, values);
    }
}

// The chip keeps partial results in the tile's own type, so a long sum in fp16 loses digits or overflows.
static void round_to(Type type, Row &values) {
    if (type == Type::F32) for (double &x : values) x = float(x);
    else if (is_float(type)) for (double &x : values) x = x == x ? widen(type, narrow(type, x)) : x;
}

void reduce_rows(Op op, const Tile &dst, const Tile &src) {  // by src, in a tree
    issue(V);
    Row upper;
    for (int r = 0; r < src.rows && src.cols > 0; r++) {
        Row values = read_row(src, r, src.cols);
        while (values.size() > 1) {
            size_t kept = (values.size() + 1) / 2;
            upper.assign(values.begin() + kept, values.end());
            apply(op, dst.form->type, upper, values);
            round_to(dst.form->type, upper);
            std::copy(upper.begin(), upper.end(), values.begin());
            values.resize(kept);
        }
        write_row(dst, r, values);
    }
}

void reduce_columns(Op op, const Tile &dst, const Tile &src) {  // by src, in a tree
    issue(V);
    if (is_empty(src)) return;
    std::vector<Row> rows;
    for (int r = 0; r < src.rows; r++) rows.push_back(read_row(src, r, src.cols));
    for (int step = 1; step < src.rows; step *= 2)
        for (int r = 0; r + step < src.rows; r += 2 * step)
            apply(op, dst.form->type, rows[r], rows[r + step]), round_to(dst.form->type, rows[r]);
    write_row(dst, 0, rows[0]);
}

static bool holds(Compare mode, double x, double y) {
    bool answers[] = {x == y, x != y, x < y, x <= y, x > y, x >= y};
    return answers[int(mode)];
}

// By `a`: a bit for each element, written in whole repeats of 256 bytes of `a`. On int32 every mode is EQ.
void compare(Compare mode, const Tile &dst, const Tile &a, const Tile *b, double scalar) {
    issue(V);
    if (a.form->type == Type::I32) mode = Compare::EQ;
    int length = round_up(a.cols, 256 / size_of(a)) / 8;
    for (int r = 0; r < a.rows && a.cols > 0; r++) {
        Row x = read_row(a, r, a.cols);
        Row y = b ? read(*b, row_start(a, r), a.cols) : Row(a.cols, scalar == scalar ? scalar : NAN);
        Span bits = touch(dst, row_start(dst, r) * size_of(dst), length, Write);
        memset(bits.data, 0, length), std::fill_n(bits.doubts, length, 0);
        for (int c = 0; c < a.cols; c++) {
            bits.data[c / 8] |= holds(mode, x[c], y[c]) << c % 8;
            if (doubt_of(x[c]) || doubt_of(y[c])) bits.doubts[c / 8] |= UNUSED | 1 << c % 8;
        }
    }
}

}  // namespace chip
