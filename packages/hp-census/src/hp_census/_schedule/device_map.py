"""Deals a profile's segments out to the devices of one process, through which each micro-batch passes in turn."""

import itertools

from hp_census._inputs.job import Job
from hp_census._schedule.pipeline import Stage
from hp_census._schedule.profile import Profile
from hp_census._setup.weights import Weight


def devices_of(profile: Profile) -> list[int]:
    """The device of each segment. A tied head brings the last one back to the embedding's."""
    placement = profile.placement
    assert placement is not None
    layers = (placement.layers.get(segment.layer or "", 0) for segment in profile.segments[1:-1])
    return [placement.embedding, *layers, placement.head]


def stages_by_device(profile: Profile) -> list[tuple[Stage, list[Weight]]]:
    """One stage for each device that runs something, with the weights of its layers that are not called."""
    assert profile.placement is not None
    devices, stages = devices_of(profile), []
    used = sorted(set(devices))
    for device in used:
        segments = [segment for segment, own in zip(profile.segments, devices, strict=True) if own == device]
        numbers = [segment.number for segment in segments if segment.number is not None]
        layers = range(numbers[0], numbers[-1] + 1) if numbers else range(0)
        homes = ((weight, profile.placement.layers.get(weight.layer or "")) for weight in profile.idle)
        idle = [weight for weight, home in homes if (home if home in used else used[0]) == device]
        stages.append((Stage(layers, segments, device == devices[0], device == devices[-1], 0), idle))
    return stages


def returned_bytes(profile: Profile, job: Job) -> int:
    """What the first device holds of the logits, which accelerate sends back to it and under autocast widens."""
    devices, logits = devices_of(profile), profile.step.cuts.logit_bytes
    if devices[0] == devices[-1]:
        return 0
    return logits if job.dtype == "float32" else 3 * logits


def sent_bytes(profile: Profile) -> list[int]:
    """The sends of one micro-batch: the hidden states at each cut, their gradients, and the logits."""
    devices = devices_of(profile)
    moves = zip(profile.segments[1:], itertools.pairwise(devices), strict=True)
    crossing = [segment.input_bytes for segment, (before, own) in moves if before != own]
    return [*crossing, *crossing, profile.step.cuts.logit_bytes if devices[0] != devices[-1] else 0]
