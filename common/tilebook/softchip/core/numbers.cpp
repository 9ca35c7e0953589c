// Number formats and rounding.
#include <limits>

#include "core.h"

namespace chip {

static inline float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

static inline float from_fp16(uint16_t bits) {
    uint32_t rest = uint32_t(bits & 0x7fff) << 13, sign = uint32_t(bits & 0x8000) << 16;
    uint32_t normal = rest + (112 << 23), subnormal = bit_cast<uint32_t>((bits & 0x3ff) * 0x1p-24f);
    return bit_cast<float>(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : rest >= 0x00800000 ? normal : subnormal));
}

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline uint16_t to_fp16(float value) {
    float size = std::fabs(value);
    uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000, bits = bit_cast<uint32_t>(size) - (112 << 23);
    uint32_t normal = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) & 0x7ff;  // the sum is rounded to fp16's last place
    return value != value ? 0x7fff : sign | (size >= 65520 ? 0x7c00 : size < 0x1p-14f ? subnormal : normal);
}

float widen(Type type, uint16_t bits) { return type == Type::BF16 ? from_bf16(bits) : from_fp16(bits); }
uint16_t narrow(Type type, float value) { return type == Type::BF16 ? to_bf16(value) : to_fp16(value); }

double to_integer(double x, Round mode) {
    switch (mode) {
        case Round::CAST_ROUND: return std::round(x);
        case Round::CAST_FLOOR: return std::floor(x);
        case Round::CAST_CEIL: return std::ceil(x);
        case Round::CAST_TRUNC: return std::trunc(x);
        case Round::CAST_ODD: return x == std::floor(x) ? x : 2 * std::floor(x / 2) + 1;
        default: return std::nearbyint(x);
    }
}

// Rounds in a mode other than the host's own, so that the conversion that follows is exact.
static double to_format(double x, Type type, Round mode) {
    if (!std::isfinite(x) || x == 0) return x;
    int digits = type == Type::F32 ? 23 : type == Type::F16 ? 10 : 7;
    int last = std::max(std::ilogb(x), type == Type::F16 ? -14 : -126) - digits;
    double rounded = std::ldexp(to_integer(std::ldexp(x, -last), mode), last);
    bool may_overflow = mode == Round::CAST_ROUND || mode == (x > 0 ? Round::CAST_CEIL : Round::CAST_FLOOR);
    return type == Type::F16 && !may_overflow ? std::clamp(rounded, -65504.0, 65504.0) : rounded;
}

template <class F>
static void with_integer(Type type, F f) {
    switch (type) {
        case Type::I64: return f(int64_t());
        case Type::I32: return f(int32_t());
        case Type::U32: return f(uint32_t());
        case Type::I16: return f(int16_t());
        case Type::U16: return f(uint16_t());
        case Type::I8: return f(int8_t());
        default: return f(uint8_t());
    }
}

template <class Value>
void decode(Type type, Span from, Value *to, int64_t count) {
    auto each = [&](auto stored, auto value_of) {
        for (int64_t i = 0; i < count; i++) {
            Value x = value_of(((const decltype(stored) *)from.data)[i]);
            to[i] = x == x ? x : NAN;  // a NaN of the user's must not look like a doubt
        }
    };
    auto same = [](auto x) { return x; };
    if (type == Type::F32) each(float(), same);
    else if (type == Type::F16) each(uint16_t(), [](uint16_t bits) { return from_fp16(bits); });
    else if (type == Type::BF16) each(uint16_t(), [](uint16_t bits) { return from_bf16(bits); });
    else with_integer(type, [&](auto stored) { each(stored, same); });

    int size = size_of(type);
    if (!any_of(from.doubts, count * size)) return;
    for (int64_t i = 0; i < count; i++)
        if (Doubt doubt = from.doubts[i * size] ?: from.doubts[i * size + size - 1]) to[i] = in_doubt(blame(doubt));
}

template <class Integer>
static void encode_integers(const double *from, Integer *to, int64_t count, Round mode, bool saturate) {
    using Limits = std::numeric_limits<Integer>;
    for (int64_t i = 0; i < count; i++) {
        double x = from[i] == from[i] ? to_integer(from[i], mode) : 0;
        if (saturate) x = std::clamp<double>(x, Limits::min(), Limits::max());
        to[i] = x >= 0x1p63 ? INT64_MAX : int64_t(std::max(x, -0x1p63));
    }
}

void encode(Type type, const double *from, Span to, int64_t count, Round mode, bool saturate) {
    if (is_float(type) && mode > Round::CAST_RINT) {
        Row rounded(from, from + count);
        for (double &x : rounded) x = to_format(x, type, mode);
        return encode(type, rounded.data(), to, count);
    }
    auto *halves = (uint16_t *)to.data;
    if (type == Type::F32) std::copy_n(from, count, (float *)to.data);
    else if (type == Type::F16) for (int64_t i = 0; i < count; i++) halves[i] = to_fp16(from[i]);
    else if (type == Type::BF16) for (int64_t i = 0; i < count; i++) halves[i] = to_bf16(from[i]);
    else with_integer(type, [&](auto t) { encode_integers(from, (decltype(t) *)to.data, count, mode, saturate); });

    int size = size_of(type);
    int64_t nans = 0;
    for (int64_t i = 0; i < count; i++) nans += from[i] != from[i];
    std::fill_n(to.doubts, count * size, 0);
    for (int64_t i = 0; nans && i < count; i++)
        if (Doubt doubt = doubt_of(from[i])) for (int byte = 0; byte < size; byte++) to.doubts[i * size + byte] = doubt;
}

}  // namespace chip
