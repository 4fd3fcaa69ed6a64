"""What must hold on every release of Transformers. `nox -s transformers -- 5.13` runs this on that release."""

import copy
import json

import pytest
import torch
import transformers
from packaging.version import Version

import hp_modules
from hp_census._cli import main
from tools import record_release
from tools.fusion_sweep.models import TYPES, tiny_model
from tools.fusion_sweep.shrink import FIRST_SPECIAL_TOKEN

RELEASE = Version(transformers.__version__)
LENGTHS = [9, 1, 2, 14]
TOKENS = torch.randint(4, FIRST_SPECIAL_TOKEN, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(1))
# For each type, the first of the tested releases on which its packed samples must be kept apart and not refused.
PACKS_FROM = {
    **dict.fromkeys(["llama", "gpt_oss", "deepseek_v3", "qwen3_vl"], "4.57"),
    **dict.fromkeys(["qwen3_next", "qwen3_5"], "5.9"),
    "olmo_hybrid": "5.20",
    **dict.fromkeys(["kimi_linear", "bailing_hybrid"], "5.23"),
    "deepseek_v4": "5.20",
    "lfm2": None,
}


def descriptions():
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    collated = collator([{"input_ids": sample.tolist()} for sample in TOKENS[0].split(LENGTHS)])
    del collated["labels"], collated["input_ids"]
    positions = {"position_ids": collated["position_ids"]}
    return [collated, positions, positions | {"attention_mask": torch.ones_like(TOKENS)}]


@pytest.mark.parametrize("model_type", [name for name in PACKS_FROM if name in TYPES])
@torch.no_grad()
def test_packed_samples_equal_separate_ones_or_are_refused(model_type):
    stock = tiny_model(model_type).train()
    for name, parameter in stock.named_parameters():
        if name.endswith("A_log"):  # As initialised, a delta net forgets too fast for a leak to show.
            parameter.fill_(-4.0)
    fused = copy.deepcopy(stock)
    hp_modules.fuse(fused, quiet=True)
    separate = torch.cat([stock(input_ids=part, use_cache=False).logits for part in TOKENS.split(LENGTHS, 1)], 1)
    may_refuse = PACKS_FROM[model_type] is None or Version(PACKS_FROM[model_type]) > RELEASE
    for description in descriptions():
        try:
            packed = fused(input_ids=TOKENS, **description).logits
        except ValueError as error:
            if not (may_refuse and "apart" in str(error)):
                raise
        else:
            torch.testing.assert_close(packed, separate, rtol=1e-4, atol=1e-4)


# For each factory that takes only tested code, the oldest release from which every later one must be taken.
TAKEN_FROM = {
    "SparseAttention": "5.20",
    "HyperConnections": "5.8",
    "AttentionResiduals": "5.23",
    "GatedResiduals": "5.26",
}


@pytest.mark.parametrize(
    "case",
    [case for case in record_release.CASES if case.model_type in TYPES],
    ids=lambda case: f"{case.factory}-{case.model_type}",
)
def test_tested_code_is_fused_and_equals_stock(case):
    stock, fused, left_alone = record_release.models_of(case)
    if left_alone and max(Version(TAKEN_FROM[case.factory]), Version(case.since)) > RELEASE:
        record_release.compare_training(stock, fused)
        return
    assert not left_alone, "run `python -m tools.record_release` on this release"
    record_release.compare(case, stock, fused)


CENSUSES = {
    "llama": ["--set", "num_hidden_layers=2"],
    "qwen3_next": ["--set", "num_hidden_layers=4", "--set", "mlp_only_layers=[0,1,2,3]"],
    # Release 4 loops over the experts that the router picked, which a run without weights cannot know.
    **({"qwen3_moe": ["--set", "num_hidden_layers=1"]} if RELEASE.major > 4 else {}),
}


@pytest.mark.parametrize("model_type", CENSUSES)
def test_the_census_prices_a_stock_and_a_fused_step(model_type, capsys):
    saved = []
    for plan in ("none", "fused"):
        status = main([model_type, *CENSUSES[model_type], "--seq-len", "128", "--plan", plan, "--json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        saved.append(json.loads(output.out)["saved_bytes"])
    assert 0 < saved[1] < saved[0]
