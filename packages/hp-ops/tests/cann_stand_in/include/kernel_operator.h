// A stand-in for the part of Ascend C that our kernels use. It computes what Huawei documents for Atlas A2, and
// refuses what the documents forbid. Arithmetic is declared for float alone, so bf16 arithmetic does not compile.
// It assumes none of the synchronisation that bisheng may insert by itself.
#pragma once

#include <math.h>

#include "machine.h"

#define __aicore__
#define __global__
#define __vector__
#define __gm__

struct half {
    uint16_t bits;
};
struct bfloat16_t {
    uint16_t bits;
};
enum pipe_t { PIPE_V = stand_in::kVector, PIPE_MTE2 = stand_in::kIn, PIPE_MTE3 = stand_in::kOut };

namespace AscendC {

using stand_in::core;
using stand_in::kBlock;
using stand_in::Require;

inline int64_t GetBlockIdx() { return core.index; }
inline int64_t GetBlockNum() { return core.count; }

template <typename T>
struct GlobalTensor {
    void SetGlobalBuffer(T* buffer) { address = reinterpret_cast<uint64_t>(buffer); }

    T GetValue(uint64_t offset) const {
        stand_in::TouchGlobal(address + offset * sizeof(T), sizeof(T), false);
        return reinterpret_cast<T*>(address)[offset];
    }

    uint64_t address = 0;
};

template <typename T>
struct LocalTensor {
    LocalTensor operator[](uint32_t offset) const {
        Require(start + uint64_t{offset} * sizeof(T) <= end, "overflow: an offset past the end of a buffer");
        return {static_cast<uint32_t>(start + offset * sizeof(T)), end};
    }

    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        return {start, end};
    }

    T GetValue(uint32_t offset) const {
        core.Issue(stand_in::kScalar);
        return *(*this)[offset].Use(stand_in::kScalar, 1, false, sizeof(T));
    }

    // Not Ascend C: checks one instruction's access, and gives its memory.
    T* Use(stand_in::Pipe pipe, int64_t count, bool writes, uint32_t alignment = kBlock) const {
        Require(count > 0, "an instruction over no elements");
        Require(start % alignment == 0, "misaligned: an operand must start on a 32-byte boundary");
        Require(start + count * sizeof(T) <= end, "overflow: an access past the end of a buffer");
        core.Touch(pipe, start, count * sizeof(T), writes);
        return reinterpret_cast<T*>(core.memory + start);
    }

    uint32_t start, end;
};

// Synchronisation

enum class HardEvent {
    V_S = stand_in::kVector * 4 + stand_in::kScalar,
    S_V = stand_in::kScalar * 4 + stand_in::kVector,
};

template <pipe_t pipe>
void PipeBarrier() {
    core.Barrier(static_cast<stand_in::Pipe>(pipe));
}

template <HardEvent event>
void SetFlag(int32_t) {
    const int from = static_cast<int>(event) / 4, to = static_cast<int>(event) % 4;
    Require(!core.raised[from][to], "deadlock: a flag was set twice");
    core.raised[from][to] = true;
    core.flags[from][to] = core.Signal(static_cast<stand_in::Pipe>(from));
}

template <HardEvent event>
void WaitFlag(int32_t) {
    const int from = static_cast<int>(event) / 4, to = static_cast<int>(event) % 4;
    Require(core.raised[from][to], "deadlock: waiting for a flag that is not set");
    core.raised[from][to] = false;
    core.known[to].Join(core.flags[from][to]);
}

// Buffers and queues

enum class TPosition { VECIN, VECOUT, VECCALC };

template <TPosition position>
struct TBuf {
    template <typename T>
    LocalTensor<T> Get() {
        return whole.template ReinterpretCast<T>();
    }

    LocalTensor<uint8_t> whole{};
};

// EnQue and DeQue make the consumer wait for the producer; FreeTensor and AllocTensor do the reverse.
template <TPosition position, int32_t depth>
struct TQue {
    static_assert(position != TPosition::VECCALC && depth == 1, "not modelled");
    static constexpr stand_in::Pipe producer = position == TPosition::VECIN ? stand_in::kIn : stand_in::kVector;
    static constexpr stand_in::Pipe consumer = position == TPosition::VECIN ? stand_in::kVector : stand_in::kOut;
    enum State { kFree, kFilling, kQueued, kDraining };
    struct Slot {
        LocalTensor<uint8_t> whole;
        State state;
        stand_in::Clock signal;
    };

    template <typename T>
    LocalTensor<T> AllocTensor() {
        for (int tries = 0; tries < count; ++tries) {
            Slot& slot = slots[next++ % count];
            if (slot.state != kFree) continue;
            slot.state = kFilling;
            ++core.heldTensors;
            core.known[producer].Join(slot.signal);
            return slot.whole.template ReinterpretCast<T>();
        }
        throw stand_in::Fault{"deadlock: a queue's tensors were never freed"};
    }

    template <typename T>
    void EnQue(const LocalTensor<T>& tensor) {
        Require(queued == nullptr, "more tensors queued than the queue's depth");
        queued = &Pass(tensor.start, kFilling, kQueued, producer);
    }

    template <typename T>
    LocalTensor<T> DeQue() {
        Require(queued != nullptr, "DeQue from an empty queue");
        Slot& slot = *queued;
        queued = nullptr;
        slot.state = kDraining;
        core.known[consumer].Join(slot.signal);
        return slot.whole.template ReinterpretCast<T>();
    }

    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor) {
        Pass(tensor.start, kDraining, kFree, consumer);
        --core.heldTensors;
    }

    Slot& Pass(uint32_t start, State from, State to, stand_in::Pipe signaller) {
        for (Slot& slot : slots) {
            if (slot.state != from || slot.whole.start != start) continue;
            slot.state = to;
            slot.signal = core.Signal(signaller);
            return slot;
        }
        throw stand_in::Fault{"a tensor did not go through AllocTensor, EnQue, DeQue and FreeTensor in turn"};
    }

    Slot slots[8] = {};
    Slot* queued = nullptr;
    int count = 0;
    uint64_t next = 0;
};

struct TPipe {
    template <TPosition position, int32_t depth>
    void InitBuffer(TQue<position, depth>& queue, uint8_t count, uint32_t bytes) {
        queueBuffers[static_cast<int>(position)] += count;
        Require(queueBuffers[static_cast<int>(position)] <= 8, "more queue buffers than there are events");
        for (; queue.count < count; ++queue.count) queue.slots[queue.count].whole = Take(bytes);
    }

    template <TPosition position>
    void InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
        buffer.whole = Take(bytes);
    }

    int8_t FetchEventID(HardEvent) { return 0; }

private:
    static LocalTensor<uint8_t> Take(uint64_t bytes) {
        const uint64_t start = core.allocated, end = start + (bytes + kBlock - 1) / kBlock * kBlock;
        Require(bytes > 0, "an empty buffer");
        Require(end <= stand_in::kBufferBytes, "overflow: the unified buffer is full");
        Require(++core.buffers <= 64, "more than 64 buffers");
        core.allocated = end;
        return {static_cast<uint32_t>(start), static_cast<uint32_t>(end)};
    }

    int queueBuffers[2] = {};
};

// Copies. A stride is the gap between blocks: in bytes in global memory, in units of 32 bytes on chip.

struct DataCopyExtParams {
    DataCopyExtParams(uint16_t count, uint32_t length, uint32_t source, uint32_t destination, uint32_t)
        : blockCount(count), blockLen(length), srcStride(source), dstStride(destination) {}

    uint32_t Padded(uint32_t elementBytes) const {
        Require(blockCount >= 1 && blockCount <= 4095, "blockCount must be in [1, 4095]");
        Require(blockLen >= 1 && blockLen <= 2097151, "blockLen must be in [1, 2097151]");
        Require(blockLen % elementBytes == 0, "blockLen must be whole elements");
        return (blockLen + kBlock - 1) / kBlock * kBlock;
    }

    uint64_t blockCount, blockLen, srcStride, dstStride;
};

template <typename T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams(bool isPad, uint8_t left, uint8_t right, T) {
        Require(!isPad && !left && !right, "not modelled");
    }
};

template <typename T>
void SetAtomicAdd() {
    static_assert(__is_same(T, float), "not modelled");
    core.atomic = true;
}

inline void SetAtomicNone() { core.atomic = false; }

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& shape,
                 const DataCopyPadExtParams<T>&) {
    const uint32_t padded = shape.Padded(sizeof(T));
    core.Issue(stand_in::kIn);
    for (uint64_t block = 0; block < shape.blockCount; ++block) {
        const uint64_t from = src.address + block * (shape.blockLen + shape.srcStride);
        stand_in::TouchGlobal(from, shape.blockLen, false);
        const auto row = dst.template ReinterpretCast<uint8_t>()[block * (padded + shape.dstStride * kBlock)];
        uint8_t* to = row.Use(stand_in::kIn, padded, true);
        std::memset(to, 0xFF, padded);  // the padding is arbitrary
        std::memcpy(to, reinterpret_cast<void*>(from), shape.blockLen);
    }
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& shape) {
    const uint32_t padded = shape.Padded(sizeof(T));
    Require(!core.atomic || __is_same(T, float), "an atomic copy must have the type of the addition");
    core.Issue(stand_in::kOut);
    for (uint64_t block = 0; block < shape.blockCount; ++block) {
        const uint64_t to = dst.address + block * (shape.blockLen + shape.dstStride);
        stand_in::TouchGlobal(to, shape.blockLen, true);
        const auto row = src.template ReinterpretCast<uint8_t>()[block * (padded + shape.srcStride * kBlock)];
        const uint8_t* from = row.Use(stand_in::kOut, padded, false);
        if (!core.atomic) std::memcpy(reinterpret_cast<void*>(to), from, shape.blockLen);
        for (uint64_t at = 0; core.atomic && at < shape.blockLen / sizeof(float); ++at) {
            reinterpret_cast<float*>(to)[at] += reinterpret_cast<const float*>(from)[at];
        }
    }
}

}  // namespace AscendC

#include "vector_unit.h"
