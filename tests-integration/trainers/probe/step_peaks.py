"""Measures the tensors' peak in each steady training step, from the memory events of torch's profiler."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile

# ZeRO-3 fetches ahead, and DDP settles its buckets, only once they have seen the order of the calls.
WARM_UP_STEPS = 2


def resident_bytes():
    gc.collect()
    objects = gc.get_objects()
    tensors = [each for each in objects if issubclass(type(each), torch.Tensor) and each.is_cpu]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    for each in objects:
        if type(each) is torch.nn.parallel.DistributedDataParallel:  # Only C++ holds the buckets, so copies stand in.
            tensors += [bucket.buffer() for bucket in each.reducer._get_zeros_like_grad_buckets()]
    plain = (getattr(each, "_local_tensor", each) for each in tensors)  # A DTensor has no memory of its own.
    return sum(storage.nbytes() for storage in {each.untyped_storage() for each in plain})


class StepPeaks(list):
    """The methods take the first arguments of `CallbackHandler`'s."""

    def begin(self, handler, arguments, state, *_):
        if state.global_step == 0:
            self.clear()
        if state.global_step >= WARM_UP_STEPS:
            self.resident = resident_bytes()
            self.recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self.recording.start()

    def end(self, handler, arguments, state, *_):
        if state.global_step > WARM_UP_STEPS:
            self.recording.stop()
            events = [each for each in self.recording.profiler.kineto_results.events() if each.name() == "[memory]"]
            changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
            self.append(self.resident + max(itertools.accumulate(changes)))
