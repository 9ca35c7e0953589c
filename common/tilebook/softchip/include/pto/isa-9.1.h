// The instructions that PyPTO 9.1's headers use, and 0.2.0's do not. Most are made of others, as they are on the chip.
#pragma once

struct TaskStat;  // for a profiler

namespace pto {

// A2 and A3 compute alike whichever is asked for.
enum class Algorithm { DEFAULT, HIGH_PRECISION };
using DivAlgorithm = Algorithm;
using ExpAlgorithm = Algorithm;
using FmodAlgorithm = Algorithm;
using FmodSAlgorithm = Algorithm;
using LogAlgorithm = Algorithm;
using PowAlgorithm = Algorithm;
using RecipAlgorithm = Algorithm;
using RemAlgorithm = Algorithm;
using RemSAlgorithm = Algorithm;
using SqrtAlgorithm = Algorithm;
enum class QuantType { INT8_SYM, INT8_ASYM };

BINARY(TCOLEXPANDADD, with_row, Add) BINARY(TCOLEXPANDSUB, with_row, Sub) BINARY(TCOLEXPANDMUL, with_row, Mul)
BINARY(TCOLEXPANDDIV, with_row, Div) BINARY(TCOLEXPANDMAX, with_row, Max) BINARY(TCOLEXPANDMIN, with_row, Min)
inline void TNEG(In dst, In src) { chip::with_scalar(Op::Mul, dst, src, -1); }
inline void TAXPY(In dst, In src, double factor) { chip::add_multiple(dst, src, factor); }
template <auto = 0, class T> void TDIVS(In dst, double x, const T &src) { chip::from_scalar(Op::Div, dst, x, src); }

// These have a scratch tile.
#define WITH_SCRATCH(NAME, op)                                                                             \
    template <auto = 0> void T##NAME(In dst, In a, In b, In) { chip::binary(Op::op, dst, a, b); }          \
    template <auto = 0, class T> void T##NAME##S(In dst, const T &src, typename T::DType x, In) {          \
        chip::with_scalar(Op::op, dst, src, x);                                                            \
    }
WITH_SCRATCH(POW, Pow) WITH_SCRATCH(REM, Remainder)
inline void TCVT(In dst, In src, In scratch, RoundMode mode, SaturationMode saturation) {
    chip::convert(dst, src, mode, saturation == SaturationMode::ON);
}
template <class T> void TSELS(const T &dst, In bits, In a, In scratch, typename T::DType x) {
    chip::select_scalar(dst, bits, a, x, scratch);
}

// The place of the extreme, and its value if a tile is given for that.
#define PLACES(NAME, op)                                                                                               \
    inline void TROWARG##NAME(In at, In src, In) { chip::find(Op::op, true, nullptr, at, src); }                       \
    inline void TCOLARG##NAME(In at, In src, In) { chip::find(Op::op, false, nullptr, at, src); }                      \
    inline void TROWARG##NAME(In values, In at, In src, In) { chip::find(Op::op, true, &values, at, src); }            \
    inline void TCOLARG##NAME(In values, In at, In src, In) { chip::find(Op::op, false, &values, at, src); }           \
    inline void TPARTARG##NAME(In values, In a, In b, In at, In a_at, In b_at) {                                       \
        chip::keep_better(Op::op, values, a, b, at, a_at, b_at);                                                       \
    }
PLACES(MAX, Max) PLACES(MIN, Min)

inline void TDEQUANT(In dst, In src, In scales, In offsets) { chip::dequantize(dst, src, scales, offsets); }
template <QuantType>
void TQUANT(In dst, In src, In scales, In scratch, const chip::Tile *offsets = nullptr) {
    chip::quantize(dst, src, scales, offsets);
}

}  // namespace pto
