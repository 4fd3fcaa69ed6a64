import math

import pytest
import torch
from ops_support import SUITES, assert_close, assert_matches_reference, draw_for, saved_beyond_inputs

import hp_ops
from hp_ops._core import tiling
from hp_ops._ops.mamba_scan import torch_backend
from hp_ops._ops.mamba_scan.cases import scan_case

SUITE = SUITES["mamba_chunk_scan"]


@pytest.mark.parametrize("length", [1, 64, 65, 200])
@pytest.mark.parametrize("decay", [0.0, 0.01, 5.0, 60.0], ids=["no decay", "weak", "strong", "beyond the floor"])
def test_matches_the_recurrence(length, decay):
    assert_matches_reference(SUITE, "torch", scan_case(2, length, (4, 2), decay=decay)(draw_for()))


@pytest.mark.parametrize("chunks", [1, 2])
def test_windows_hand_on_the_state_and_its_gradient(chunks, monkeypatch):
    monkeypatch.setattr(tiling, "_HOST_TILE", chunks * 2 * 64 * 64)
    assert_matches_reference(SUITE, "torch", scan_case(1, 290, decay=0.01)(draw_for()))


@pytest.mark.parametrize("decay", [0.001, 0.1, 5.0])
def test_products_in_bf16_with_an_accelerators_chunks(decay, monkeypatch):
    monkeypatch.setattr(torch_backend, "multiplies_slowly", lambda tensor: False)
    monkeypatch.setattr(torch_backend, "_HOST_CHUNK", torch_backend._ACCELERATOR_CHUNK)
    arguments = scan_case(1, 400, (4, 1), (16, 32), decay=decay)(draw_for(torch.bfloat16))
    assert_matches_reference(SUITE, "torch", arguments, torch.bfloat16)


def test_an_infinite_decay_starts_a_sample():
    arguments = scan_case(1, 150, decay=0.01, states=False)(draw_for())
    arguments["g"][:, 70] = -math.inf
    alone = {name: arguments[name][:, 70:] for name in ("x", "dt", "g", "b", "c")}
    packed, _ = hp_ops.mamba_chunk_scan(**arguments)
    assert_close({"out": packed[:, 70:]}, {"out": hp_ops.mamba_chunk_scan(**arguments | alone)[0]}, 1e-6)
    assert_matches_reference(SUITE, "torch", arguments)


def test_saves_only_its_inputs():
    assert not saved_beyond_inputs(hp_ops.mamba_chunk_scan, scan_case(1, 70)(draw_for()))
