// The vector instructions that compute. Each goes by one operand's valid shape and ignores the others', as on the chip.
#include "core.h"

namespace chip {

// The chip has no remainder. It takes these four steps, each rounded to fp32, for int32 too.
static double remainder_in_steps(float a, float b, Round mode) {
    volatile float product = float(to_integer(a / b, mode)) * b;  // volatile, so that no FMA skips its rounding
    return a - product;
}

static int32_t power_of_integers(int64_t base, int64_t exponent) {
    if (exponent < 0 && std::abs(base) != 1) return 0;
    uint32_t result = 1, factor = base;
    for (uint64_t rest = std::abs(exponent); rest; rest /= 2, factor *= factor) result *= rest % 2 ? factor : 1;
    return result;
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
        case Op::Pow:
            if (!is_float(type)) return whole(power_of_integers);
            return each([](double x, double y) { return x != x ? x : y != y ? y : std::pow(x, y); });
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

// For an instruction of several steps, which keeps what it has so far in dst.
static void require_apart(const Tile &dst, const Tile &operand) {
    if (dst.address == operand.address && !is_empty(dst))
        fault("hazard", "its result lies where an operand does, and the chip writes there before it has read it all");
}

// The chip's vector unit lacks a few operations. The scalar unit does those, between two handshakes.
template <class F>
static void on_unit(Pipe unit, F work) {
    if (unit == S) handshake(V, S);
    issue(unit), work();
    if (unit == S) handshake(S, V);
}

// A double cannot hold every int64. These keep all that rounding to fp32 needs.
static void make_exact(Row &values, Span from) {
    for (size_t i = 0; i < values.size(); i++) {
        int64_t x = ((const int64_t *)from.data)[i];
        if (std::fabs(values[i]) >= 0x1p53) values[i] = (x & ~0x7ff) | (x & 0x7ff ? 0x800 : 0);
    }
}

void convert(const Tile &dst, const Tile &src, Round mode, bool saturate) {  // by dst
    issue(V);
    Type from = src.form->type, to = dst.form->type;
    bool has_mode = mode != Round::CAST_NONE && (mode != Round::CAST_ODD || (from == Type::F32 && to == Type::F16));
    if (!has_mode || (from == Type::I32 && to == Type::F16)) mode = is_float(to) ? Round::CAST_RINT : Round::CAST_TRUNC;
    for (int r = 0; r < dst.rows; r++) {
        Row values = read_row(src, r, dst.cols);
        if (from == Type::I64) make_exact(values, touch(src, row_start(src, r) * 8, dst.cols * 8, Read));
        if (from == to) for (double &x : values) x = to_integer(x, mode);
        write(dst, row_start(dst, r), values, from == to ? Round::CAST_RINT : mode, saturate);
    }
}

void unary(Op op, const Tile &dst, const Tile &src) {  // by dst
    issue(V);
    if (op == Op::Recip && !is_empty(dst)) require_same_shape(same_shape(dst, src)), require_apart(dst, src);
    require_whole_rows(dst, src, op == Op::Recip);  // which is a division of the scalar 1
    Operand to(op, dst), from(op, src);
    Row unused(std::max(dst.cols, 0));
    for (int r = 0; r < dst.rows; r++) combine(op, to, r, read_row(from, r, dst.cols), unused);
}

// A remainder of int32 turns its operands into fp32 where they lie, and back again. Large ones lose their last bits.
static void prepare_remainder(const Tile &dst, const Tile &operand) {
    require_apart(dst, operand);
    for (int r = 0; r < dst.rows && dst.form->type == Type::I32; r++) {
        Row values = read_row(operand, r, dst.cols);
        for (double &x : values) x = float(x);
        write(operand, row_start(operand, r), values, Round::CAST_RINT, true);
    }
}

void binary(Op op, const Tile &dst, const Tile &a, const Tile &b) {  // by dst
    on_unit(op == Op::Shl || op == Op::Shr ? S : V, [&] {
        if (op == Op::Remainder || op == Op::Fmod) prepare_remainder(dst, a), prepare_remainder(dst, b);
        Operand to(op, dst), left(op, a), right(op, b);
        for (int r = 0; r < dst.rows; r++)
            combine(op, to, r, read_row(left, r, dst.cols), read_row(right, r, dst.cols));
    });
}

void with_scalar(Op op, const Tile &dst, const Tile &src, double scalar) {  // by dst
    Type type = dst.form->type;
    if (is_empty(dst)) return;
    if (op == Op::And || op == Op::Or) return fill(dst, scalar), binary(op, dst, src, dst);  // in place, src is lost
    if (op == Op::Add || op == Op::Mul || op == Op::Div || op == Op::Min) require_same_shape(same_shape(dst, src));
    if (op == Op::Div && is_float(type) && dst.address == src.address) {  // in place, it multiplies by the reciprocal
        op = Op::Mul, scalar = 1 / float(scalar);
        if (type != Type::F32) scalar = widen(type, narrow(type, scalar));
    }
    on_unit(op == Op::Div && !is_float(type) ? S : V, [&] {
        if (op == Op::Remainder || op == Op::Fmod) prepare_remainder(dst, src);
        else if (running_pipe() == V) require_whole_rows(dst, src, true);
        Row scalars(dst.cols, scalar == scalar ? scalar : NAN);
        for (int r = 0; r < dst.rows; r++) combine(op, dst, r, read_row(src, r, dst.cols), scalars);
    });
}

void from_scalar(Op op, const Tile &dst, double scalar, const Tile &src) {  // by dst
    issue(V);
    require_apart(dst, src), require_whole_rows(dst, src, true);
    for (int r = 0; r < dst.rows; r++) combine(op, dst, r, Row(dst.cols, scalar), read_row(src, r, dst.cols));
}

void add_multiple(const Tile &dst, const Tile &src, double factor) {  // by dst
    issue(V);
    for (int r = 0; r < dst.rows; r++) {
        Row terms = read_row(src, r, dst.cols);
        for (double &x : terms) x *= factor;
        combine(Op::Add, dst, r, terms, read_row(dst, r, dst.cols));
    }
}

// By src, which is lost. There is a scale and an offset for each row.
void quantize(const Tile &dst, const Tile &src, const Tile &scales, const Tile *offsets) {
    issue(V);
    for (int r = 0; r < src.rows; r++) {
        Row values = read_row(src, r, src.cols);
        double scale = read_row(scales, r, 1)[0], offset = offsets ? read_row(*offsets, r, 1)[0] : 0;
        for (double &x : values) x = float(float(x * scale) + offset);
        spoil(touch(src, row_start(src, r) * 4, src.cols * 4, Write), src.cols * 4);
        write(dst, row_start(dst, r), values, Round::CAST_RINT, true);
    }
}

void dequantize(const Tile &dst, const Tile &src, const Tile &scales, const Tile &offsets) {  // by dst
    for (int r = 0; r < dst.rows; r++) {
        double scale, offset;
        on_unit(S, [&] { scale = read_row(scales, r, 1)[0], offset = read_row(offsets, r, 1)[0]; });
        issue(V);
        Row values = read_row(src, r, dst.cols);
        for (double &x : values) x = float(x - offset) * scale;
        write_row(dst, r, values);
    }
}

void exclusive_or(const Tile &dst, const Tile &a, const Tile *b, double scalar, const Tile &scratch) {  // by dst
    issue(V);
    scribble(scratch, scratch.rows, scratch.form->cols * size_of(dst), scratch.cols * size_of(dst));
    if (b) return binary(Op::Xor, dst, a, *b);
    require_apart(dst, a), with_scalar(Op::Xor, dst, a, scalar);
}

void prelu(const Tile &dst, const Tile &src, const Tile &slopes, const Tile &scratch) {  // by dst
    issue(V);
    require_apart(dst, src);
    scribble(scratch, 1, 0, scratch.form->rows * scratch.form->cols + 16);  // a mask, and then what TSEL needs
    binary(Op::LeakyRelu, dst, src, slopes);
}

// By dst. `b` is the column if `a` has dst's valid shape, and otherwise `a` is. A row-major column is one whole block
// for each row, whatever its type says, and that block is repeated along the row.
void with_column(Op op, const Tile &dst, const Tile &a, const Tile &b) {
    issue(V);
    if (is_empty(dst)) return;
    bool b_is_column = same_shape(a, dst);
    if (ISA_9_1 && b_is_column && same_shape(b, dst)) b_is_column = row_start(a, 1) >= row_start(b, 1);
    const Tile &full = b_is_column ? a : b, &column = b_is_column ? b : a;
    int period = column.form->order == Order::Rows ? BLOCK / size_of(dst) : 1;
    if (period == 1) {  // it is first spread into blocks, in the buffer's last 8 KB, whatever lies there
        int64_t length = round_up(dst.rows < 256 ? dst.rows : 240, 8) * BLOCK;
        spoil(touch(Buffer::Vec, CAPACITY[int(Buffer::Vec)] - (8 << 10), length, Write), length);
    }
    Row blocks = read(column, 0, dst.rows * period), spread(dst.cols);
    for (int r = 0; r < dst.rows; r++) {
        for (int c = 0; c < dst.cols; c++) spread[c] = blocks[r * period + (c & (period - 1))];
        if (b_is_column) combine(op, dst, r, read_row(full, r, dst.cols), spread);
        else combine(op, dst, r, spread, read_row(full, r, dst.cols));
    }
}

// By dst. `b` is the row if `a` has dst's valid shape, and otherwise `a` is. Before 9.1, both have dst's pitch.
void with_row(Op op, const Tile &dst, const Tile &a, const Tile &b) {
    issue(V);
    bool b_is_row = same_shape(a, dst);
    const Tile &pitched = !ISA_9_1 ? dst : b_is_row ? a : b;
    require_short_steps(dst, pitched);
    for (int r = 0; r < dst.rows; r++) {
        int64_t start = row_start(pitched, r);
        combine(op, dst, r, read(a, b_is_row ? start : 0, dst.cols), read(b, b_is_row ? 0 : start, dst.cols));
    }
}

// One operand has dst's valid shape. Where the other falls short of it, the first is copied.
void partial(Op op, const Tile &dst, const Tile &a, const Tile &b) {
    issue(V);
    if (is_empty(dst)) return;
    const Tile &full = same_shape(a, dst) ? a : b, &part = same_shape(a, dst) ? b : a;
    require_same_shape(same_shape(full, dst) && part.rows <= dst.rows && part.cols <= dst.cols);
    if (part.cols < dst.cols && !is_empty(part)) require_apart(dst, part);  // all of `full` is copied first
    for (int r = 0; r < dst.rows; r++) {
        Row values = read_row(full, r, dst.cols);
        Row head = read_row(part, r, r < part.rows ? part.cols : 0);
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

// Products and integers end on the scalar unit, which first waits for every pipe.
static void fold_rows_into(const Tile &scratch, Op op, const Tile &src) {
    int size = size_of(src), pitch = scratch.form->cols * size, repeats = src.cols * size / 256;
    if (op == Op::Mul || !is_float(src.form->type)) {
        scribble(scratch, op == Op::Mul ? 1 : src.rows, pitch, BLOCK);
        barrier(PIPES), issue(S);
    } else if (src.cols * size > 256) {
        if (repeats < 2 && pitch < 256) fault("limit", "its scratch tile is too narrow, and the chip then skips it");
        scribble(scratch, src.rows, pitch, 256 * (op == Op::Add ? std::max(repeats / 2, 1) : 1));
    }
}

void reduce_rows(Op op, const Tile &dst, const Tile &src, const Tile *scratch) {  // by src, in a tree
    issue(V);
    if (scratch) fold_rows_into(*scratch, op, src);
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

void reduce_columns(Op op, const Tile &dst, const Tile &src, const Tile *scratch) {  // by src, in a tree
    issue(V);
    if (is_empty(src)) return;
    int length = src.cols * size_of(src);
    if (scratch) scribble(*scratch, src.rows / 2, scratch->form->cols * size_of(*scratch), length);
    std::vector<Row> rows;
    for (int r = 0; r < src.rows; r++) rows.push_back(read_row(src, r, src.cols));
    for (int step = 1; step < src.rows; step *= 2)
        for (int r = 0; r + step < src.rows; r += 2 * step)
            apply(op, dst.form->type, rows[r], rows[r + step]), round_to(dst.form->type, rows[r]);
    scribble(dst, 1, 0, round_up(length, BLOCK));  // the result is copied there in whole blocks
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
        Row y = b ? read(*b, row_start(ISA_9_1 ? *b : a, r), a.cols) : Row(a.cols, scalar == scalar ? scalar : NAN);
        Span bits = touch(dst, row_start(dst, r) * size_of(dst), length, Write);
        spoil(bits, length);
        memset(bits.data, 0, (a.cols + 7) / 8), std::fill_n(bits.doubts, a.cols / 8, 0);
        if (a.cols % 8) bits.doubts[a.cols / 8] = UNUSED | uint8_t(0xff << a.cols % 8);
        for (int c = 0; c < a.cols; c++) {
            bits.data[c / 8] |= holds(mode, x[c], y[c]) << c % 8;
            if (doubt_of(x[c]) || doubt_of(y[c])) bits.doubts[c / 8] |= UNUSED | 1 << c % 8;
        }
    }
}

}  // namespace chip
