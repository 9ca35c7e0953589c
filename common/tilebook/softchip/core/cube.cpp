// The cube core's instructions. L1 and L0C hold their tiles in strips, as on the chip. L0A and L0B, which nothing else
// can see, hold plain rows here; but their pitch follows the valid shape, as on the chip, so a disagreement shows.
#include "core.h"

namespace chip {

constexpr int FRACTAL = 16;  // the cube works on 16 rows at a time, and its sums lie in strips of 16 columns
constexpr int LONGEST_SIDE = 4095, LONGEST_ROW_STRIDE = 65535;

static int strip_of(const Tile &tile) { return BLOCK / size_of(tile); }
static int operand_pitch(const Tile &tile) {
    return round_up(tile.cols, tile.form->buffer == Buffer::Left ? std::max(FRACTAL, strip_of(tile)) : FRACTAL);
}

// A window on a tile in strips, each `lines` long and `width` elements wide. Calls f(bytes, done, count) for each
// strip: `count` elements of the window's first line start at `bytes`, and `done` elements lie before them.
template <class F>
static void each_strip(const Tile &tile, int64_t lines, int width, int line, int start, int height, int count,
                       Access access, F f) {
    int size = size_of(tile);
    for (int done = 0, n; done < count && height > 0; done += n) {
        int at = start + done;
        n = std::min(width - at % width, count - done);
        int64_t first = (at / width * lines + line) * width + at % width;
        f(touch(tile, first * size, ((height - 1) * width + n) * size, access), done, n);
    }
}

// Between a window on a tile in L1 and plain rows that are `pitch` bytes apart.
static void move_window(const Tile &tile, int lines, int line, int start, int height, int count, Access access,
                        Span plain, int64_t pitch) {
    int size = size_of(tile);
    each_strip(tile, lines, strip_of(tile), line, start, height, count, access, [&](Span strip, int done, int n) {
        for (int r = 0; r < height; r++) {
            Span to = strip + r * BLOCK, from = plain + (r * pitch + done * size);
            if (access == Read) std::swap(to, from);
            if (n * size < BLOCK) copy(to, from, n * size);
            else memcpy(to.data, from.data, BLOCK), memcpy(to.doubts, from.doubts, BLOCK * sizeof(Doubt));
        }
    });
}

// PyPTO 0.2.0 asks for the whole tile, even past its tensor's end. That is no fault of a kernel, so here only the valid
// part is read, and the rest of what the chip would load is undefined.
void load_matrix(const Tile &dst, const Global &src) {
    int size = size_of(dst);
    if (src.strips) {
        int64_t length = dst.rows * BLOCK, skipped = src.stride[1] * size / BLOCK - src.shape[2] * FRACTAL;
        if (src.shape[1] > 1 && skipped > LONGEST_ROW_STRIDE)
            fault("limit", "it skips " + std::to_string(skipped) + " rows of an NZ tensor, and 65,535 is the most");
        for (int64_t strip = 0; strip < src.shape[1]; strip++) {
            Span to = touch(dst, strip * dst.form->rows * BLOCK, length, Write);
            read_global(src.address + strip * (length + skipped * BLOCK), to, length);
        }
        return;
    }
    int asked_rows = src.shape[3], asked_cols = round_up(src.shape[4], strip_of(dst));
    int rows = std::min(dst.rows, asked_rows), cols = std::min<int>(dst.cols, src.shape[4]);
    if (rows > 1 && src.stride[3] > LONGEST_ROW_STRIDE)
        fault("limit", "its matrix's rows lie " + std::to_string(src.stride[3]) +
                           " elements apart, and the cube's load can step 65,535");
    if (rows < asked_rows || cols < asked_cols)
        each_strip(dst, dst.form->rows, strip_of(dst), 0, 0, asked_rows, asked_cols, Write,
                   [&](Span strip, int, int) { spoil(strip, asked_rows * BLOCK); });
    static Held plain(CAPACITY[int(Buffer::Mat)]);
    int64_t length = cols * size;
    touch(dst, 0, rows * length, Write);  // so it fits `plain` too
    for (int r = 0; r < rows; r++) read_global(src.address + r * src.stride[3] * size, plain.span() + r * length, length);
    move_window(dst, dst.form->rows, 0, 0, rows, cols, Write, plain.span(), length);
}

void pad_matrix(const Tile &tile) {  // with zeros: the rows below the valid ones, and the strips to their right
    issue(MTE2);
    const Form &form = *tile.form;
    int first = round_up(tile.cols, strip_of(tile));
    Held zeros(form.cols * size_of(tile));
    if (form.padded_to_fractal) {
        int height = round_up(tile.rows, FRACTAL) - tile.rows;
        return move_window(tile, form.rows, tile.rows, 0, height, first, Write, zeros.span(), 0);
    }
    move_window(tile, form.rows, 0, first, tile.rows, form.cols - first, Write, zeros.span(), 0);
    move_window(tile, form.rows, tile.rows, 0, form.rows - tile.rows, form.cols, Write, zeros.span(), 0);
}

// A window on the sums in L0C, as plain rows.
static Row read_sums(const Tile &acc, int lines, int row, int col, int rows, int cols) {
    Row sums(int64_t(rows) * cols), strip(rows * FRACTAL);
    each_strip(acc, lines, FRACTAL, row, col, rows, cols, Read, [&](Span bytes, int done, int n) {
        decode(acc.form->type, bytes, strip.data(), (rows - 1) * FRACTAL + n);
        for (int r = 0; r < rows; r++) std::copy_n(&strip[r * FRACTAL], n, &sums[r * cols + done]);
    });
    return sums;
}

// A scale is the top 19 bits of an fp32, in the low half of 64 bits.
static double scale_of(uint64_t bits) { return bit_cast<float>(uint32_t(bits) & 0xffffe000); }

// The same window, scaled, clamped and rounded to `type`, as it leaves the cube.
static Held finished(const Tile &acc, int row, int col, int rows, int cols, Type type, Finish finish) {
    int lines = acc.form->compact ? round_up(acc.rows, FRACTAL) : acc.form->rows;
    Row sums = read_sums(acc, lines, row, col, rows, cols);
    if (finish.scale) for (double &x : sums) x = float(x) * float(scale_of(finish.scale));
    for (int c = 0; finish.scales && c < cols; c++) {
        Span bits = touch(*finish.scales, (col + c) * 8, 8, Read);
        float scale = bits.doubts[0] ? in_doubt(blame(bits.doubts[0])) : scale_of(*(uint64_t *)bits.data);
        for (int r = 0; r < rows; r++) sums[r * cols + c] = float(sums[r * cols + c]) * scale;
    }
    if (finish.relu) for (double &x : sums) x = x < 0 ? 0 : x;
    Held bytes(sums.size() * size_of(type));
    encode(type, sums.data(), bytes.span(), sums.size());
    return bytes;
}

void store_sums(const Global &dst, const Tile &src, bool add, Finish finish) {  // by src
    issue(FIX);
    if (is_empty(src)) return;
    Held sums = finished(src, 0, 0, src.rows, src.cols, dst.type, finish);
    int64_t size = size_of(dst.type), width = dst.strips ? dst.shape[4] : src.cols;
    int64_t row_pitch = dst.strips ? width : dst.stride[3], strip_pitch = dst.shape[2] * dst.shape[3] * width;
    for (int64_t c = 0; c < src.cols; c += width)
        for (int64_t r = 0; r < src.rows; r++) {
            uint64_t address = dst.address + (c / width * strip_pitch + r * row_pitch) * size;
            Span from = sums.span() + (r * src.cols + c) * size;
            store_bytes(dst.type, address, from, std::min(width, src.cols - c) * size, add);
        }
}

static void sums_to_l1(const Tile &dst, int to_row, int to_col, const Tile &src, int row, int col, const Tile &by,
                       Finish finish) {
    issue(FIX);
    if (dst.form->order != Order::ColumnStrips) refuse("move of a matmul's sums into L1 as plain rows");
    Held sums = finished(src, row, col, by.rows, by.cols, dst.form->type, finish);
    move_window(dst, dst.form->rows, to_row, to_col, by.rows, by.cols, Write, sums.span(), by.cols * size_of(dst));
}

void insert(const Tile &dst, const Tile &src, int row, int col, Finish finish) {
    Tile written = {src.form, 0, src.form->rows, int(round_up(src.cols, strip_of(dst)))};  // more than is valid
    sums_to_l1(dst, row, col, src, 0, 0, written, finish);
}

template <class Element>
static void turn(const void *from, int rows, int cols, void *to, int pitch) {
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < cols; c++) ((Element *)to)[c * pitch + r] = ((const Element *)from)[r * cols + c];
}

void extract(const Tile &dst, const Tile &src, int row, int col, Finish finish) {  // by dst
    if (src.form->buffer == Buffer::Acc) return sums_to_l1(dst, 0, 0, src, row, col, dst, finish);
    if (src.form->buffer != Buffer::Mat) refuse("move from the vector buffer into L1, which belongs to later chips");
    issue(MTE1);
    int size = size_of(dst), pitch = operand_pitch(dst);
    Span to = touch(dst, 0, int64_t(dst.rows) * pitch * size, Write);
    for (int r = 0; r < dst.rows && dst.cols < pitch; r++)
        spoil(to + (r * pitch + dst.cols) * size, (pitch - dst.cols) * size);
    if (src.form->order == Order::ColumnStrips)
        return move_window(src, src.form->rows, row, col, dst.rows, dst.cols, Read, to, pitch * size);

    static Held plain(CAPACITY[int(Buffer::Left)]);
    move_window(src, src.form->cols, col, row, dst.cols, dst.rows, Read, plain.span(), dst.rows * size);
    auto turn_all = [&](auto element, auto doubts) {
        turn<decltype(element)>(plain.data.data(), dst.cols, dst.rows, to.data, pitch);
        if (any_of(plain.doubts.data(), dst.cols * dst.rows * size))
            turn<decltype(doubts)>(plain.doubts.data(), dst.cols, dst.rows, to.doubts, pitch);
        else for (int r = 0; r < dst.rows; r++) std::fill_n(to.doubts + r * pitch * size, dst.cols * size, 0);
    };
    if (size == 1) turn_all(uint8_t(), uint16_t());
    else if (size == 2) turn_all(uint16_t(), uint32_t());
    else turn_all(uint32_t(), uint64_t());
}

#if defined(__AVX512F__)
constexpr int REGISTER = 64;  // in bytes. g++ would keep a vector that is wider than the host's in memory.
#elif defined(__AVX__)
constexpr int REGISTER = 32;
#else
constexpr int REGISTER = 16;
#endif

// sums += a @ b, for `rows` of a, which is a multiple of 16. Most of a large check's time is spent here.
template <class Value>
static void multiply(const Tile &a, const Tile &b, int rows, Row &sums) {
    constexpr int LANES = REGISTER / sizeof(Value), PARTS = LANES < FRACTAL ? 2 : 1;
    constexpr int HEIGHT = 8 / PARTS, WIDTH = PARTS * LANES;
    typedef Value Lanes __attribute__((vector_size(REGISTER), aligned(sizeof(Value))));
    int depth = a.cols, a_pitch = operand_pitch(a), b_pitch = operand_pitch(b), size = size_of(a);
    static std::vector<Value> left, right;
    left.resize(rows * a_pitch), right.resize(depth * b_pitch);
    decode(a.form->type, touch(a, 0, left.size() * size, Read), left.data(), left.size());
    decode(b.form->type, touch(b, 0, right.size() * size, Read), right.data(), right.size());
    for (int col = 0; col < b_pitch; col += WIDTH)
        for (int row = 0; row < rows; row += HEIGHT) {
            Lanes totals[HEIGHT * PARTS] = {};
            const Value *factors = &left[row * a_pitch], *line = &right[col];
            for (int k = 0; k < depth; k++, line += b_pitch) {
#pragma GCC unroll 8
                for (int i = 0; i < HEIGHT * PARTS; i++)
                    totals[i] += factors[i / PARTS * a_pitch + k] * ((const Lanes *)line)[i % PARTS];
            }
#pragma GCC unroll 8
            for (int r = 0; r < HEIGHT; r++) {
                Value total[WIDTH];
                for (int part = 0; part < PARTS; part++) ((Lanes *)total)[part] = totals[r * PARTS + part];
                double *to = &sums[(col / FRACTAL * rows + row + r) * FRACTAL + col % FRACTAL];
                for (int c = 0; c < WIDTH; c++) to[c] += total[c];
            }
        }
}

void matmul(const Tile &c, const Tile &a, const Tile &b, const Tile *bias, bool accumulate) {  // m and k by a; n by b
    issue(M);
    if (std::max({a.rows, a.cols, b.cols}) > LONGEST_SIDE) fault("limit", "a side of its matmul is over 4,095");
    // PyPTO lays an fp32 operand out in steps of 16, and forgets to tell a matmul that has a bias.
    if (size_of(a) == 4 && !a.k_aligned && a.rows > FRACTAL && round_up(a.cols, 8) % FRACTAL)
        fault("hazard", "with a bias, the cube may misread an fp32 operand that is " + std::to_string(a.cols) +
                            " deep, unless K is padded to a multiple of 16 or the bias is added afterwards");
    int rows = round_up(a.rows, FRACTAL), cols = operand_pitch(b);
    Row sums = accumulate ? read(c, 0, rows * cols) : Row(rows * cols);  // in strips
    if (bias) {
        Row values = read(*bias, 0, b.cols);
        for (int col = 0; col < b.cols; col++)
            for (int r = 0; r < rows; r++) sums[(col / FRACTAL * rows + r) * FRACTAL + col % FRACTAL] = values[col];
    }
    // Products of 16-bit floats are exact in fp32, and the others in fp64.
    if (size_of(a) == 2) multiply<float>(a, b, rows, sums);
    else multiply<double>(a, b, rows, sums);
    write(c, 0, sums);
}

}  // namespace chip
