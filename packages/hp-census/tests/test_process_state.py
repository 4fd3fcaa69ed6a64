"""A census builds, prints and changes as little as it can outside itself."""

import collections
import gc
import logging
import subprocess
import sys
import warnings
from types import ModuleType

import pytest
import torch
import transformers
from census_support import small_census
from torch import nn
from transformers.integrations import sdpa_attention

from hp_census import census


def test_a_plain_module_needs_no_transformers_and_prints_nothing():
    code = """
import sys, torch, hp_census
print(hp_census.census(torch.nn.Linear(8, 8), torch.ones(2, 8)).parameters, "transformers" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("72 False\n", "")


def test_a_mapping_that_builds_its_items_is_not_read(monkeypatch):
    built = []

    class Factory(collections.OrderedDict):
        def __getitem__(self, key):
            built.append(key)

    library = ModuleType("library")
    library.ACTIVATIONS = Factory(xielu=object)
    monkeypatch.setitem(sys.modules, "library", library)
    census(nn.Linear(4, 4), torch.ones(4))
    assert built == []


def test_advice_for_a_real_run_is_kept_for_that_run(caplog, monkeypatch):
    log = transformers.utils.logging.get_logger("transformers.models.advising")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)

    class Advising(nn.Linear):
        def forward(self, x):
            log.warning_once("install a faster kernel")
            return super().forward(x)

    census(Advising(4, 4), torch.ones(4))
    assert caplog.messages == []
    Advising(4, 4)(torch.ones(4))
    assert caplog.messages == ["install a faster kernel"]


def test_torchs_warnings_are_hidden_and_the_callers_own_are_not():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small_census("llama", seq_len=8, device="910b3", fsdp=2)
        assert not [warning for warning in caught if warning.category is UserWarning]

    with pytest.warns(UserWarning, match="mine"):
        census(nn.Linear(4, 4), torch.ones(4), loss=lambda y: warnings.warn("mine", stacklevel=1) or y.sum())


@pytest.mark.parametrize("device", ["910b3", "cuda"])
def test_the_process_is_as_before_and_torchs_classes_are_never_patched(device):
    def classes():
        return dict(vars(torch.UntypedStorage)), dict(vars(nn.Module))

    def state():
        levels = transformers.logging.get_verbosity(), logging.root.manager.disable
        modules = dict(vars(sdpa_attention)), "torch_npu" in sys.modules
        return gc.get_threshold(), sys.excepthook, list(warnings.filters), levels, modules, classes()

    small_census("llama", seq_len=8, device=device, tp=2)  # This one does the imports.
    before, during = state(), []
    small_census("llama", seq_len=8, device=device, tp=2, progress=lambda stage: during.append(classes()))
    assert state() == before
    assert during[-1] == classes()
