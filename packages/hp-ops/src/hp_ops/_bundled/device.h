// What our Ascend C kernels share: moving tiles between global memory and fp32 buffers, and sums over them.
//
// A tile is a few rows of `columns` fp32 values, where `columns` is a multiple of kLanes. Loads pad with zeros, so
// arithmetic never needs a mask. Every function here returns with its vector work finished; a kernel's own vector
// calls need a Fence() before anything that depends on them.
#pragma once

#include "kernel_operator.h"

namespace hp {

using Floats = AscendC::LocalTensor<float>;
using Bytes = AscendC::LocalTensor<uint8_t>;

constexpr int32_t kBlockBytes = 32;  // the unit of alignment, and of strides on chip
constexpr int32_t kLanes = 64;       // fp32 values in one repeat of a vector instruction
constexpr uint8_t kRepeatBlocks = 8;
constexpr int64_t kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2;

// A tensor of up to three axes, whose last is contiguous. launch.py packs it.
struct Operand {
    uint64_t address;  // 0 for a tensor that is absent
    int64_t dtype;
    int64_t outer;  // the strides of the first two axes, in elements
    int64_t inner;
};

__aicore__ inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

__aicore__ inline void Fence() { AscendC::PipeBarrier<PIPE_V>(); }

// One value, through the scalar unit's cache. Only for tensors that this kernel does not write.
template <typename T>
__aicore__ inline T ValueAt(const Operand& from, int64_t offset) {
    AscendC::GlobalTensor<T> values;
    values.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(from.address));
    return values.GetValue(offset);
}

// This core's part of range(count). Neighbours stay together, so that their scalars share cache lines.
struct Share {
    __aicore__ inline explicit Share(int64_t count)
        : first(count * AscendC::GetBlockIdx() / AscendC::GetBlockNum()),
          end(count * (AscendC::GetBlockIdx() + 1) / AscendC::GetBlockNum()) {}
    int64_t first, end;
};

// One vector core's buffers. Each queue has two, so that copies in, arithmetic and copies out overlap.
class Core {
public:
    // `rows` is the most that one Load or Store moves. A column takes 4 * rows floats here, plus what Rows gives out.
    __aicore__ inline Core(int64_t width, int32_t columns, int32_t rows) : width_(width), columns_(columns) {
        pipe_.InitBuffer(incoming_, 2, rows * columns * sizeof(float));
        pipe_.InitBuffer(outgoing_, 2, rows * columns * sizeof(float));
    }

    __aicore__ inline Floats Values(int32_t count) {
        pipe_.InitBuffer(buffers_[used_], count * sizeof(float));
        return buffers_[used_++].Get<float>();
    }

    __aicore__ inline Floats Rows(int32_t rows) { return Values(rows * columns_); }

    __aicore__ inline void Zero(const Floats& values, int32_t count) {
        AscendC::Duplicate(values, 0.0f, count);
        Fence();
    }

    // Widens the tile at `column` of the rows that start at `start` and are `from.inner` apart.
    __aicore__ inline void Load(const Floats& tile, const Operand& from, int64_t start, int64_t column,
                                int32_t rows = 1) {
        const int32_t count = Least(columns_, width_ - column);
        const Transfer transfer(from, start + column, count, rows, columns_);
        const AscendC::DataCopyPadExtParams<uint8_t> padding(false, 0, 0, 0);
        Bytes raw = incoming_.AllocTensor<uint8_t>();
        for (int32_t row = 0; row < rows; row += transfer.rows) {
            const AscendC::DataCopyExtParams shape(transfer.rows, transfer.bytes, transfer.gap, transfer.localGap, 0);
            AscendC::DataCopyPad(raw[row * transfer.pitch], transfer.Row(row), shape, padding);
        }
        incoming_.EnQue(raw);
        raw = incoming_.DeQue<uint8_t>();
        if (count == columns_) {
            Widen(tile, raw, from.dtype, rows * columns_);
        } else {
            Zero(tile, rows * columns_);
            for (int32_t row = 0; row < rows; ++row) {
                Widen(tile[row * columns_], raw[row * transfer.pitch], from.dtype, count);
            }
        }
        incoming_.FreeTensor(raw);
        Fence();
    }

    // The reverse of Load, rounding to nearest even.
    __aicore__ inline void Store(const Operand& to, int64_t start, int64_t column, const Floats& tile,
                                 int32_t rows = 1) {
        StoreValues(to, start + column, tile, Least(columns_, width_ - column), rows);
    }

    __aicore__ inline void StoreValues(const Operand& to, int64_t start, const Floats& values, int32_t count,
                                       int32_t rows = 1) {
        const Transfer transfer(to, start, count, rows, columns_);
        Bytes raw = outgoing_.AllocTensor<uint8_t>();
        Narrow(raw, values, to.dtype, (rows - 1) * columns_ + count);
        outgoing_.EnQue(raw);
        raw = outgoing_.DeQue<uint8_t>();
        for (int32_t row = 0; row < rows; row += transfer.rows) {
            const AscendC::DataCopyExtParams shape(transfer.rows, transfer.bytes, transfer.localGap, transfer.gap, 0);
            AscendC::DataCopyPad(transfer.Row(row), raw[row * transfer.pitch], shape);
        }
        outgoing_.FreeTensor(raw);
        Fence();
    }

    // Adds one row of a tile to fp32 values that no other core touches, so the order of the additions is fixed.
    __aicore__ inline void Accumulate(const Operand& to, int64_t start, int64_t column, const Floats& row) {
        const Transfer transfer(to, start + column, Least(columns_, width_ - column), 1, columns_);
        Floats copy = outgoing_.AllocTensor<float>();
        AscendC::Muls(copy, row, 1.0f, columns_);
        outgoing_.EnQue(copy);
        copy = outgoing_.DeQue<float>();
        AscendC::GlobalTensor<float> sums;  // an atomic copy must have the type of the addition
        sums.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(transfer.address));
        AscendC::PipeBarrier<PIPE_MTE3>();
        AscendC::SetAtomicAdd<float>();
        AscendC::DataCopyPad(sums, copy, AscendC::DataCopyExtParams(1, transfer.bytes, 0, 0, 0));
        AscendC::SetAtomicNone();
        outgoing_.FreeTensor(copy);
        Fence();
    }

    // out[o] = sum over i of weights[o * outStep + i * inStep] * in[i], for rows o and i.
    __aicore__ inline void Combine(const Floats& out, int32_t outs, const Floats& in, int32_t ins,
                                   const float* weights, int32_t outStep, int32_t inStep) {
        for (int32_t i = 0; i < ins; ++i) {
            for (int32_t o = 0; o < outs; ++o) {
                const float weight = weights[o * outStep + i * inStep];
                if (i == 0) {
                    AscendC::Muls(out[o * columns_], in, weight, columns_);
                } else {
                    AscendC::Axpy(out[o * columns_], in[i * columns_], weight, columns_);
                }
            }
            Fence();
        }
    }

    // Adds each row's dot product with `other[row * otherStep]` to that row's kLanes running sums.
    __aicore__ inline void AddDots(const Floats& lanes, const Floats& tile, int32_t rows, const Floats& other,
                                   int32_t otherStep, const Floats& scratch) {
        for (int32_t row = 0; row < rows; ++row) {
            AscendC::Mul(scratch[row * columns_], tile[row * columns_], other[row * otherStep], columns_);
        }
        Fence();
        // Add may feed one repeat's result to the next only as its second source, with a repeat stride of zero.
        const AscendC::BinaryRepeatParams inPlace(1, 1, 1, 0, kRepeatBlocks, 0);
        for (int32_t row = 0; row < rows; ++row) {
            const Floats sums = lanes[row * kLanes];
            AscendC::Add(sums, scratch[row * columns_], sums, static_cast<uint64_t>(kLanes),
                         static_cast<uint8_t>(columns_ / kLanes), inPlace);
        }
        Fence();
    }

    // Finishes AddDots: one value for each row. ReduceSum would stall the scalar unit once a row.
    __aicore__ inline void SumLanes(const Floats& sums, const Floats& lanes, int32_t rows) {
        AscendC::WholeReduceSum(sums, lanes, kLanes, rows, 1, 1, kRepeatBlocks);
        Fence();
    }

    // Hands vector results to the scalar unit, which has to wait for them.
    __aicore__ inline void ReadBack(float* scalars, const Floats& values, int32_t count) {
        Await<AscendC::HardEvent::V_S>();
        for (int32_t index = 0; index < count; ++index) {
            scalars[index] = values.GetValue(index);
        }
        Await<AscendC::HardEvent::S_V>();
    }

private:
    // Rows as bytes. One copy moves them all, unless they overlap or lie too far apart for its 32-bit gap.
    struct Transfer {
        __aicore__ inline Transfer(const Operand& tensor, int64_t start, int32_t count, int32_t allRows,
                                   int32_t columns) {
            const int64_t size = tensor.dtype == kFloat32 ? 4 : 2;
            const int64_t between = (tensor.inner - count) * size;
            const bool together = between >= 0 && between <= 0xFFFFFFFFLL;
            address = tensor.address + start * size;
            stride = tensor.inner * size;
            rows = together ? allRows : 1;
            bytes = count * size;
            pitch = columns * size;
            gap = rows > 1 ? between : 0;
            localGap = rows > 1 ? (pitch - bytes) / kBlockBytes : 0;
        }

        __aicore__ inline AscendC::GlobalTensor<uint8_t> Row(int32_t row) const {
            AscendC::GlobalTensor<uint8_t> global;
            global.SetGlobalBuffer(reinterpret_cast<__gm__ uint8_t*>(address + row * stride));
            return global;
        }

        uint64_t address;
        int64_t stride;
        uint16_t rows;
        uint32_t bytes, pitch, gap, localGap;
    };

    template <AscendC::HardEvent event>
    __aicore__ inline void Await() {
        const int32_t id = pipe_.FetchEventID(event);
        AscendC::SetFlag<event>(id);
        AscendC::WaitFlag<event>(id);
    }

    __aicore__ inline void Widen(const Floats& to, const Bytes& from, int64_t dtype, int32_t count) {
        if (dtype == kBfloat16) {
            AscendC::Cast(to, from.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, count);
        } else if (dtype == kFloat16) {
            AscendC::Cast(to, from.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, count);
        } else {
            AscendC::Muls(to, from.ReinterpretCast<float>(), 1.0f, count);
        }
    }

    __aicore__ inline void Narrow(const Bytes& to, const Floats& from, int64_t dtype, int32_t count) {
        if (dtype == kBfloat16) {
            AscendC::Cast(to.ReinterpretCast<bfloat16_t>(), from, AscendC::RoundMode::CAST_RINT, count);
        } else if (dtype == kFloat16) {
            AscendC::Cast(to.ReinterpretCast<half>(), from, AscendC::RoundMode::CAST_RINT, count);
        } else {
            AscendC::Muls(to.ReinterpretCast<float>(), from, 1.0f, count);
        }
    }

    AscendC::TPipe pipe_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> incoming_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> outgoing_;
    AscendC::TBuf<AscendC::TPosition::VECCALC> buffers_[10];
    int32_t used_ = 0;
    int64_t width_;
    int32_t columns_;
};

}  // namespace hp
