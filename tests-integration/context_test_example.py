"""docs/examples/fsdp2.py with each of its flags, on two and four gloo ranks: `nox -s context-parallel`."""

import functools

import pytest
import torch
import transformers
from context_example import (
    BALANCED,
    assert_follows_stock,
    assert_peak_as_priced,
    census_json,
    example,
    read_checkpoint,
    saved_model,
)
from context_ranks import on_ranks, succeeded

MODELS = {
    "llama": {},
    "qwen3_moe": BALANCED | {"num_hidden_layers": 2},
    "qwen3_next": BALANCED,
    "deepseek_v4": BALANCED | {"num_hidden_layers": 3},
}
SEQ_LEN = 256
KEPT = "--no-reshard-after-forward --no-reshard-after-backward --grad-sync last"
# The model, the rows of a step, and the flags. A search is replaced by the flags of its best layout.
CASES = {
    2: [
        ("llama", 1, "--search --memory 4MiB"),
        ("llama", 4, f"--fsdp 2 {KEPT} --optimizer-kernel fused"),
        ("llama", 2, "--fsdp 2 --cp 2 --cp-scheme gather --batch-size 2 --recompute-layers 0,2-3"),
        ("llama", 1, "--fsdp 2 --cp 2 --recompute selective --optimizer-kernel foreach"),
        ("llama", 1, "--cp 2 --activation-budget 1MiB"),
        ("llama", 1, "--fsdp 2 --cp 2 --dtype bfloat16"),
        ("llama", 1, "--cp 2 --dtype bfloat16 --recompute full"),
        ("llama", 1, "--fsdp 2 --cp 2 --dtype bfloat16 --precision pure"),
        ("qwen3_moe", 1, "--ep 2 --cp 2 --recompute alternate"),
        ("qwen3_next", 1, "--fsdp 2 --ep 2 --cp 2 --recompute full"),
        ("deepseek_v4", 1, "--fsdp 2 --cp 2"),
    ],
    4: [
        ("qwen3_moe", 2, "--search --memory 2MiB"),
        ("qwen3_moe", 2, "--fsdp 4 --ep 2 --cp 2"),
        ("qwen3_moe", 2, "--fsdp 2 --ep 2 --expert-fsdp 1 --cp 4 --cp-scheme gather"),
    ],
}
ALL = [(ranks, *case) for ranks, cases in CASES.items() for case in cases]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: saved_model(tmp_path_factory.mktemp(name), name, **MODELS[name]))


@pytest.fixture(scope="module")
def launch(model_of, tmp_path_factory):
    """For a number of ranks: each case's flags, checkpoint and runs."""

    def prepared(ranks, name, rows, flags):
        job = f"--world-size {ranks} --tp 1 --pp 1 --seq-len {SEQ_LEN} --global-batch {rows}"
        if "--search" in flags:
            flags = " ".join(census_json(model_of(name), f"{job} {flags}")["search"][0]["flags"])
        return f"{job} {flags}", tmp_path_factory.mktemp("checkpoint")

    @functools.cache
    def run(ranks):
        cases = {case: prepared(ranks, *case) for case in CASES[ranks]}
        jobs = [
            example(model_of(case[0]), f"{flags} --steps 4 --save {folder}", measures=True)
            for case, (flags, folder) in cases.items()
        ]
        return {case: (*cases[case], runs) for case, runs in zip(cases, on_ranks(jobs, ranks), strict=True)}

    return run


@pytest.mark.parametrize(("ranks", "name", "rows", "flags"), ALL)
def test_it_peaks_within_3_percent_of_the_census(ranks, name, rows, flags, launch, model_of):
    flags, _, runs = launch(ranks)[name, rows, flags]
    assert_peak_as_priced(runs, model_of(name), flags)


@pytest.mark.parametrize(("ranks", "name", "rows", "flags"), [case for case in ALL if "bfloat16" not in case[-1]])
def test_it_trains_as_stock_does_on_one_rank(ranks, name, rows, flags, launch, model_of):
    _, checkpoint, runs = launch(ranks)[name, rows, flags]
    assert_follows_stock(succeeded(runs)[0].losses, checkpoint, model_of(name), SEQ_LEN, rows)


def test_a_run_resumes_in_another_layout_and_saves_a_whole_model(model_of, tmp_path):
    model, job = model_of("qwen3_moe"), "--seq-len 32 --global-batch 4"
    layouts = {"same": "--fsdp 4 --ep 2 --cp 2", "other": "--fsdp 1 --ep 4 --optimizer-kernel fused"}
    jobs = [example(model, f"{job} {layouts['same']} --steps 2 --save {tmp_path}/begun")]
    for name, layout in layouts.items():
        folders = f"--resume {tmp_path}/begun --save {tmp_path}/{name} --output {tmp_path}/{name}/model"
        jobs.append(example(model, f"{job} {layout} --steps 4 {folders}"))
    begun, *resumed = (succeeded(runs)[0].losses for runs in on_ranks(jobs, 4))
    for name, losses in zip(layouts, resumed, strict=True):
        assert len(losses) == 2
        assert_follows_stock(begun + losses, tmp_path / name, model, seq_len=32, rows=4)
        whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name / "model")
        torch.testing.assert_close(whole.state_dict(), read_checkpoint(tmp_path / name)["model"], rtol=0, atol=0)
