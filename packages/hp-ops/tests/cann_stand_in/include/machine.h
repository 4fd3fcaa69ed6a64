// A model of one A2 vector core, for kernel_operator.h: its memory, and which of its pipes have waited for which.
//
// Calls run at once and in program order. On the chip the four pipes run side by side, so each access is checked
// against the earlier ones with vector clocks: it is a race unless a barrier, a flag or a queue orders the two.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>

namespace stand_in {

struct Fault {
    const char* what;
};

inline void Require(bool holds, const char* otherwise) {
    if (!holds) throw Fault{otherwise};
}

constexpr uint32_t kBlock = 32;
constexpr uint32_t kBufferBytes = 184 * 1024;  // of 192 KiB; CANN's own calls use the rest

enum Pipe { kScalar, kVector, kIn, kOut, kPipes };

// For each pipe, how many of its instructions are known to have finished.
struct Clock {
    uint64_t done[kPipes];

    void Join(const Clock& other) {
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            if (other.done[pipe] > done[pipe]) done[pipe] = other.done[pipe];
        }
    }
};

struct Core {
    struct Block {
        Pipe writer;
        uint64_t written;
        Clock read;
    };

    alignas(kBlock) uint8_t memory[kBufferBytes];
    Block blocks[kBufferBytes / kBlock];
    uint64_t issued[kPipes];
    Clock known[kPipes];
    Clock flags[kPipes][kPipes];
    bool raised[kPipes][kPipes];
    uint32_t allocated, buffers, heldTensors;
    bool atomic;
    int64_t index, count;

    void Issue(Pipe pipe) {
        ++issued[pipe];
        if (pipe == kScalar) Barrier(pipe);  // the only pipe that keeps its own order
    }

    void Barrier(Pipe pipe) { known[pipe].done[pipe] = issued[pipe]; }

    // What a pipe that waits for `pipe` learns.
    Clock Signal(Pipe pipe) const {
        Clock clock = known[pipe];
        clock.done[pipe] = issued[pipe];
        return clock;
    }

    void Touch(Pipe pipe, uint32_t start, uint32_t bytes, bool writes) {
        for (uint32_t at = start / kBlock; at * kBlock < start + bytes; ++at) {
            Block& block = blocks[at];
            Require(Follows(pipe, block.writer, block.written), "race: an earlier write may not have finished");
            if (!writes) {
                block.read.done[pipe] = issued[pipe];
                continue;
            }
            for (int reader = 0; reader < kPipes; ++reader) {
                Require(Follows(pipe, reader, block.read.done[reader]), "race: an earlier read may not have finished");
            }
            block.writer = pipe;
            block.written = issued[pipe];
        }
    }

    bool Follows(Pipe pipe, int other, uint64_t instruction) const {
        return instruction <= known[pipe].done[other] || (other == pipe && instruction == issued[pipe]);
    }
};

// What a test gives each launch, and gets back.
struct Report {
    const uint64_t* extents;  // the start and end of each argument
    uint64_t arguments;
    uint64_t onlyLastCore;
    uint64_t bytesRead, bytesWritten;
    const char* fault;
};

struct Write {
    uint64_t end;
    int64_t core;
    uint64_t instruction;
};

inline Core core;
inline Report* report;
inline std::map<uint64_t, Write> writes;  // to global memory in this launch, by start

inline void TouchGlobal(uint64_t start, uint64_t bytes, bool isWrite) {
    bool inside = false;
    for (uint64_t index = 0; index < report->arguments; ++index) {
        inside |= report->extents[2 * index] <= start && start < start + bytes &&
                  start + bytes <= report->extents[2 * index + 1];
    }
    Require(inside, "access outside every argument");
    (isWrite ? report->bytesWritten : report->bytesRead) += bytes;
    auto earlier = writes.lower_bound(start + bytes);
    if (earlier != writes.begin() && (--earlier)->second.end > start) {
        Require(isWrite, "race: reading global memory that this launch writes");
        Require(earlier->second.core == core.index, "race: two cores write the same global memory");
        Require(core.Follows(kOut, kOut, earlier->second.instruction), "race: two copies write the same global memory");
    }
    if (isWrite) writes[start] = {start + bytes, core.index, core.issued[kOut]};
}

template <typename Arguments>
void Launch(void (*kernel)(Arguments), uint32_t cores, void*, void* stream, const Arguments& arguments) {
    static_assert(__is_pod(Arguments), "a kernel takes only plain data");
    writes.clear();
    try {
        Require(cores >= 1 && cores <= 65535, "the block count must be in [1, 65535]");
        Require(stream != nullptr, "launched on the default stream, not on torch's");
        for (uint32_t index = report->onlyLastCore ? cores - 1 : 0; index < cores; ++index) {
            std::memset(&core, 0, sizeof core);
            std::memset(core.memory, 0xFF, sizeof core.memory);  // NaN in every floating type
            core.index = index;
            core.count = cores;
            kernel(arguments);
            Require(core.heldTensors == 0, "a queue's tensor was never freed");
            Require(!core.atomic, "atomic mode was left on for the next kernel");
            for (auto& from : core.raised) {
                for (bool raised : from) Require(!raised, "a flag was set and never waited for");
            }
        }
    } catch (const Fault& fault) {
        report->fault = fault.what;
    }
}

}  // namespace stand_in

extern "C" void stand_in_report_to(stand_in::Report* report) { stand_in::report = report; }
