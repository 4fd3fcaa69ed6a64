"""The operators as subjects: each suite's realistic call, through one contender."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import hp_ops
from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._conformance.compare import Results, evaluate, is_floating
from hp_ops._conformance.layer import Layer
from hp_ops._core.operator import OPERATORS
from tools.bench.peers import PEERS, TOKEN_LOOPS, Peer
from tools.bench.workload import Job, Unavailable, Workload, copies

SUITES = {suite.operator: suite for suite in all_suites()}
ASCEND_TILES = "triton-ascend"  # our Triton kernels with Ascend's tiles, where "triton" has a GPU's
_BACKEND_OF = {"reference": "eager", "compiled": "eager", ASCEND_TILES: "triton"}


def takes_part(operator: str, contender: str) -> bool:
    if contender in PEERS:
        return operator in PEERS[contender]
    backend = _BACKEND_OF.get(contender, contender)
    return OPERATORS[operator].has_backend(backend)


def _arguments(job: Job) -> dict[str, Any]:
    case = SUITES[job.subject].workload
    if job.tokens is not None and isinstance(case, Layer):
        case = replace(case, tokens=job.tokens)
    return case(Draw(job.dtype, job.device))


def _frozen(job: Job) -> tuple[str, ...]:
    """No model trains these."""
    return SUITES[job.subject].constants + SUITES[job.subject].frozen_when_huge


def _ours(job: Job, arguments: dict[str, Any]) -> Callable[..., Any]:
    function, backend = SUITES[job.subject].function, _BACKEND_OF.get(job.contender, job.contender)
    if job.contender == "compiled":
        if job.subject in TOKEN_LOOPS:
            raise Unavailable("not compiled: the reference is a Python loop over tokens")
        return torch.compile(OPERATORS[job.subject].reference, dynamic=False)
    try:
        hp_ops.explain_backend(function, **arguments, backend=backend)
    except (ImportError, ValueError) as error:
        raise Unavailable(str(error)) from error
    return functools.partial(function, backend=backend)


def build(job: Job) -> Workload:
    arguments, frozen = _arguments(job), _frozen(job)
    peer = PEERS[job.contender][job.subject] if job.contender in PEERS else Peer(_ours(job, arguments))

    def results() -> Results:
        return evaluate(lambda **ours: peer.finish(peer.call(**peer.prepare(**ours))), copies(arguments), frozen=frozen)

    # Looser than the conformance suite, which has no peer that rounds between its kernels.
    tolerance = 2 * SUITES[job.subject].tolerance(job.dtype)
    return Workload(peer.call, peer.prepare(**arguments), results, tolerance, frozen)


def expected(job: Job) -> Results:
    """The reference's results in fp32, which every device has."""
    reference = OPERATORS[job.subject].reference
    wide = {name: value.float() if is_floating(value) else value for name, value in _arguments(job).items()}
    return evaluate(reference, wide, frozen=_frozen(job))
