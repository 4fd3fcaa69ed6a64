// The vector instructions of kernel_operator.h.
#pragma once

namespace stand_in {

using Floats = AscendC::LocalTensor<float>;

template <typename To, typename From>
To BitCast(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

inline float Widen(bfloat16_t value) { return BitCast<float>(uint32_t{value.bits} << 16); }

inline float Widen(half value) {
    const int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
    const float finite = exponent == 0 ? ldexpf(fraction, -24) : ldexpf(fraction + 1024, exponent - 25);
    const float size = exponent < 31 ? finite : fraction == 0 ? INFINITY : NAN;
    return value.bits >> 15 ? -size : size;
}

inline void Narrow(bfloat16_t& to, float value) {
    const uint32_t bits = BitCast<uint32_t>(value);
    to.bits = isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline void Narrow(half& to, float value) {
    const float size = fabsf(value);
    if (!(size < 65520.0f)) {
        to.bits = isnan(value) ? 0x7FFF : 0x7C00;
    } else {
        const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
        to.bits = ((exponent + 14) << 10) + static_cast<int>(nearbyintf(ldexpf(size, 10 - exponent)));
    }
    to.bits |= signbit(value) ? 0x8000 : 0;
}

// A source must be the destination itself, or clear of it.
template <typename T, typename U>
const U* Source(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<U>& src, int64_t count) {
    const bool apart = dst.start + count * sizeof(T) <= src.start || src.start + count * sizeof(U) <= dst.start;
    Require(apart || (dst.start == src.start && sizeof(T) == sizeof(U)), "a source partly overlaps the destination");
    return src.Use(kVector, count, false);
}

// dst[i] = formula(dst[i], a[i], b[i])
template <typename Formula>
void Map(const Floats& dst, const Floats& a, const Floats& b, int32_t count, Formula formula) {
    core.Issue(kVector);
    const float *left = Source(dst, a, count), *right = Source(dst, b, count);
    float* out = dst.Use(kVector, count, true);
    for (int32_t at = 0; at < count; ++at) out[at] = formula(out[at], left[at], right[at]);
}

inline void RequireRepeats(int64_t mask, int64_t repeats) {
    Require(mask >= 1 && mask <= 64, "the mask of an fp32 instruction must be in [1, 64]");
    Require(repeats >= 1 && repeats <= 255, "the repeat count must be in [1, 255]");
}

}  // namespace stand_in

namespace AscendC {

// `d` is the destination's old value, `a` and `b` are the sources, and `s` is the scalar.
#define STAND_IN_MAP(a_, b_, formula) \
    stand_in::Map(dst, a_, b_, count, [=]([[maybe_unused]] float d, [[maybe_unused]] float a, \
                                          [[maybe_unused]] float b) { return formula; })
#define STAND_IN_UNARY(Name, formula) \
    inline void Name(const stand_in::Floats& dst, const stand_in::Floats& src, int32_t count) { \
        STAND_IN_MAP(src, src, formula); \
    }
#define STAND_IN_BINARY(Name, formula) \
    inline void Name(const stand_in::Floats& dst, const stand_in::Floats& x, const stand_in::Floats& y, \
                     int32_t count) { \
        STAND_IN_MAP(x, y, formula); \
    }
#define STAND_IN_WITH_SCALAR(Name, formula) \
    template <typename T> \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& s, int32_t count) { \
        STAND_IN_MAP(src, src, formula); \
    }

STAND_IN_UNARY(Exp, expf(a))
STAND_IN_UNARY(Sqrt, sqrtf(a))
STAND_IN_BINARY(Add, a + b)
STAND_IN_BINARY(Sub, a - b)
STAND_IN_BINARY(Mul, a * b)
STAND_IN_BINARY(Div, a / b)
STAND_IN_BINARY(MulAddDst, a * b + d)
STAND_IN_WITH_SCALAR(Adds, a + s)
STAND_IN_WITH_SCALAR(Muls, a * s)
STAND_IN_WITH_SCALAR(Axpy, a * s + d)

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& s, int32_t count) {
    STAND_IN_MAP(dst, dst, s);
}

enum class RoundMode { CAST_NONE, CAST_RINT };

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count) {
    core.Issue(stand_in::kVector);
    const U* from = stand_in::Source(dst, src, count);
    T* to = dst.Use(stand_in::kVector, count, true);
    if constexpr (__is_same(T, float)) {
        Require(mode == RoundMode::CAST_NONE, "a widening cast takes only CAST_NONE");
        for (uint32_t at = 0; at < count; ++at) to[at] = stand_in::Widen(from[at]);
    } else {
        Require(mode == RoundMode::CAST_RINT || __is_same(T, half), "a cast to bf16 needs a rounding mode");
        for (uint32_t at = 0; at < count; ++at) stand_in::Narrow(to[at], from[at]);
    }
}

// Strides are in blocks of 32 bytes: eight floats.
struct BinaryRepeatParams {
    BinaryRepeatParams(uint8_t dstBlock, uint8_t src0Block, uint8_t src1Block, uint8_t dstRepeat, uint8_t src0Repeat,
                       uint8_t src1Repeat)
        : dst(8 * dstRepeat), src0(8 * src0Repeat), src1(8 * src1Repeat) {
        Require(dstBlock == 1 && src0Block == 1 && src1Block == 1, "not modelled");
    }

    uint32_t dst, src0, src1;
};

inline void Add(const stand_in::Floats& dst, const stand_in::Floats& src0, const stand_in::Floats& src1, uint64_t mask,
                uint8_t repeats, const BinaryRepeatParams& steps) {
    stand_in::RequireRepeats(mask, repeats);
    core.Issue(stand_in::kVector);
    for (uint32_t repeat = 0; repeat < repeats; ++repeat) {
        const stand_in::Floats out = dst[repeat * steps.dst], first = src0[repeat * steps.src0];
        Require(repeat == 0 || first.start != dst.start, "only Add's second source may be an earlier repeat's result");
        const float* a = stand_in::Source(out, first, mask);
        const float* b = stand_in::Source(out, src1[repeat * steps.src1], mask);
        float* sums = out.Use(stand_in::kVector, mask, true);
        for (uint64_t at = 0; at < mask; ++at) sums[at] = a[at] + b[at];
    }
}

// One sum for each repeat, added pairwise. The destination's stride is in elements, and it may start at any.
inline void WholeReduceSum(const stand_in::Floats& dst, const stand_in::Floats& src, int32_t mask, int32_t repeats,
                           int32_t dstRepeatStride, int32_t srcBlockStride, int32_t srcRepeatStride) {
    stand_in::RequireRepeats(mask, repeats);
    Require(srcBlockStride == 1, "not modelled");
    core.Issue(stand_in::kVector);
    for (int32_t repeat = 0; repeat < repeats; ++repeat) {
        float lanes[64] = {};
        std::memcpy(lanes, src[8 * repeat * srcRepeatStride].Use(stand_in::kVector, mask, false), mask * sizeof(float));
        for (int count = 32; count > 0; count /= 2) {
            for (int at = 0; at < count; ++at) lanes[at] = lanes[2 * at] + lanes[2 * at + 1];
        }
        *dst[repeat * dstRepeatStride].Use(stand_in::kVector, 1, true, sizeof(float)) = lanes[0];
    }
}

}  // namespace AscendC
