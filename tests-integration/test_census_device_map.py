"""The census of a model that `device_map` spreads over one process's devices."""

import collections
import itertools

import pytest
import torch
from census_support import allocations, real_model, small_census
from transformers.integrations import accelerate as placing

from hp_census import CensusError

DEEP = {"num_hidden_layers": 8}
TIED = {"tie_word_embeddings": True}


def loaded_map(model, devices):
    """What `from_pretrained` calls, for devices of 64 GiB."""
    return placing._get_device_map(model, "auto", dict.fromkeys(range(devices), 64 << 30), None)


def device_of(name, device_map):
    return next(device for key, device in device_map.items() if f"{name}.".startswith(f"{key}."))


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        (DEEP, 4),
        (DEEP | TIED, 2),
        pytest.param(DEEP | {"vocab_size": 8192}, 3, marks=pytest.mark.exhaustive),  # A device has the embedding alone.
    ],
    ids=str,
)
def test_each_device_has_the_weights_that_transformers_gives_it(changes, devices):
    with torch.device("meta"):
        model = real_model("llama", **changes)
    device_map, expected = loaded_map(model, devices), collections.Counter()
    for name, parameter in model.named_parameters():
        # The census keeps the final norm with the head.
        expected[device_of("lm_head" if name == "model.norm.weight" else name, device_map)] += 4 * parameter.numel()
    report = small_census("llama", changes, seq_len=32, device_map=devices)
    assert [stage["parameter_bytes"] for stage in report.stages] == [expected[each] for each in sorted(expected)]
    assert (len(report.stages) > 1, report.unpriced) == (True, [])
    assert report.peak_bytes == max(stage["peak_bytes"] for stage in report.stages)


@pytest.mark.exhaustive
def test_the_last_device_s_peak_is_that_of_a_real_run_of_its_part():
    model, tokens = real_model("llama", **DEEP), torch.randint(5, 512, (1, 256))
    device_map = loaded_map(model, 2)
    layers = [each for number, each in enumerate(model.model.layers) if device_of(f"model.layers.{number}", device_map)]
    part = torch.nn.ModuleList([*layers, model.model.norm, model.lm_head])
    optimizer = torch.optim.AdamW(part.parameters())

    def step():
        hidden = torch.randn(1, 256, 64, requires_grad=True)
        rotation = model.model.rotary_emb(hidden, torch.arange(256)[None])
        for layer in layers:
            hidden = layer(hidden, position_embeddings=rotation)
        loss = model.loss_function(model.lm_head(model.model.norm(hidden)), tokens, 512)
        del hidden
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    real = 3 * sum(4 * each.numel() for each in part.parameters()) + max(itertools.accumulate(allocations(step)))
    report = small_census("llama", DEEP, seq_len=256, device_map=2)
    assert report.stages[-1]["peak_bytes"] == pytest.approx(real, rel=0.03)


@pytest.mark.exhaustive
def test_the_devices_take_turns_and_the_first_gets_the_logits_back():
    options = {
        "seq_len": 512,
        "device": "910b3",
        "dtype": "bfloat16",
        "recompute": "full",
        "lora": 4,
        "global_batch": 4,
    }
    one, two = (small_census("llama", DEEP | {"vocab_size": 2048}, device_map=each, **options) for each in (1, 2))
    assert two.cost["step_seconds"] == pytest.approx(one.cost["step_seconds"] + two.cost["seconds"]["pipeline"])
    assert two.cost["collective_bytes"] == {"send": 4 * 2 * 512 * (2 * 64 + 2048)}
    assert two.cost["tokens_per_second"] < one.cost["tokens_per_second"] / 2
    assert two.stages[0]["peak_bytes"] > 6 * 512 * 2048
    assert "device map over 2" in str(two)


@pytest.mark.exhaustive
def test_a_remedy_keeps_the_map_and_gives_its_fullest_device_s_peak():
    options = {"seq_len": 1024, "device_map": 2}
    least = small_census("llama", DEEP, recompute="full", **options).peak_bytes
    remedy = small_census("llama", DEEP, memory=int(1.05 * least), remedy=True, **options).remedy
    assert remedy["layout"]["world_size"] == 1
    recomputed = remedy["layout"]["recomputed_layers"]
    found = small_census("llama", DEEP, recompute_layers=recomputed, **options)
    assert remedy["peak_bytes"] == pytest.approx(found.peak_bytes, rel=0.01)


def test_a_layout_that_shards_is_refused():
    with pytest.raises(CensusError, match="--device-map is not priced with --fsdp"):
        small_census("llama", device_map=2, fsdp=2)
