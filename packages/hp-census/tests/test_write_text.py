"""Editing a user's YAML, JSON or script in place, and saving a job's files. Nothing here is traced."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from census_support import SMALL_MODELS

from hp_census import CensusError
from hp_census._inputs.job_file import Launch
from hp_census._inputs.locate import locate, read_flags
from hp_census._inputs.record import read_record
from hp_census._write.drafts import WRITERS, Drafts, Origin
from hp_census._write.edits import REMOVED, Appended
from hp_census._write.saving import save
from hp_census._write.yaml_text import edited


@pytest.mark.parametrize(
    ("before", "edits", "after"),
    [
        ("a: 1  # why\r\nb: 'x'\r\n", {"a": 2, "b": "it's", "c": 3}, "a: 2  # why\r\nb: 'it''s'\r\nc: 3\r\n"),
        ("\ufeffA: True\n# end", {"a": False, "b": "off"}, "\ufeffA: False\nb: 'off'\n# end"),
        ("a: &n 4\nb: *n\n", {"a": 1}, "a: 1\nb: 4\n"),
        ("a: &n 4\nb: *n\n", {"b": 1}, "a: &n 4\nb: 1\n"),
        ("base: &x {k: 1}\ns:\n  <<: *x\n  j: 2\n", {"s.k": 5}, "base: &x {k: 1}\ns:\n  <<: *x\n  j: 2\n  k: 5\n"),
        ("s:\n    k: 1 # c\n\n# next\nt: 2\n", {"s.j.i": 2}, "s:\n    k: 1 # c\n    j:\n      i: 2\n\n# next\nt: 2\n"),
        ("s:  # empty\nt: {a: 1}\n", {"s.k": 1, "t.b": "x"}, 's:  # empty\n  k: 1\nt: {a: 1, "b": "x"}\n'),
        ("a: z.json # mine\nb: |\n  text\n", {"a": REMOVED, "c": 1}, "# a: z.json # mine\nb: |\n  text\nc: 1\n"),
        ("l:\n  - m: 1\nz: 1\n", {"l": Appended([{"m": 2, "n": 3}])}, "l:\n  - m: 1\n  - m: 2\n    n: 3\nz: 1\n"),
        ("l: [] # none\n", {"l": Appended([{"m": 2}])}, "l: # none\n  - m: 2\n"),
        ("l:\n- 1\n- 2\nz:\n", {"l": [3], "z": 4}, "l: [3]\nz: 4\n"),
    ],
)
def test_yaml_keeps_every_other_character(before, edits, after):
    assert edited(before, edits, is_json=False) == after


def test_json_keeps_its_layout():
    before = '{\r\n\t"a": 1,\r\n\t"b": "x",\r\n\t"c": 1e-4\r\n}'
    after = '{\r\n\t"b": "y",\r\n\t"c": 1e-4,\r\n\t"d": {"e": true}\r\n}'
    assert edited(before, {"a": REMOVED, "b": "y", "d.e": True}, is_json=True) == after


def test_a_change_that_would_reach_other_keys_is_refused():
    with pytest.raises(ValueError, match=r"a\.k cannot be changed"):
        edited("a: &x\n  k: 1\nb: *x\n", {"a.k": 2}, is_json=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "qwen3_moe", **SMALL_MODELS["qwen3_moe"]}))


def draft(model, target, trainer=None, flags=None, **layout):
    flags = {"plan": "none"} | (flags or {}) if trainer else flags or {}
    config, job = locate(model, flags)
    origin = Origin(model, config, job, read_flags(flags), {})
    return Drafts(WRITERS[trainer or job.trainer.name], origin, Path(target)).make(read_flags(layout))


def text_of(found):
    return next(iter(found.files.values())).decode()


SWIFT = """#!/bin/bash
# two cards
n=2
ASCEND_RT_VISIBLE_DEVICES=4,5 NPROC_PER_NODE=$n \\
swift sft \\
    --model model --dataset 'my data.jsonl' \\
    --deepspeed zero2 \\
    --per_device_train_batch_size "4" \\
    --max_length 64  # short
echo done
"""


def test_a_script_keeps_its_quotes_comments_and_line_ends():
    Path("run.sh").write_bytes(SWIFT.replace("\n", "\r\n").encode())
    found = draft("run.sh", "new.sh", world_size=4, zero=0, batch_size=1, global_batch=8)
    expected = SWIFT.replace("4,5 NPROC_PER_NODE=$n", "0,1,2,3 NPROC_PER_NODE=4").replace('"4"', '"1"')
    expected = expected.replace("    --deepspeed zero2 \\\n", "")
    expected = expected.replace("64", "64 \\\n    --gradient_accumulation_steps 2")
    assert text_of(found) == expected.replace("\n", "\r\n")
    assert (found.command, found.job.ranks, found.job.zero) == ("bash new.sh", 4, 0)


def test_a_script_with_a_launcher_and_a_yaml_gets_overrides_and_more_nodes():
    Path("job.yaml").write_text("model_name_or_path: model\ndataset: d\nbf16: true\n")
    Path("run.sh").write_text("torchrun --nproc-per-node=8 src/train.py job.yaml\n")
    found = draft("run.sh", "new.sh", world_size=16, batch_size=2)
    assert found.nodes == 2
    assert text_of(found).startswith('torchrun --nnodes 2 --node_rank "${NODE_RANK:?}"')
    assert text_of(found).endswith("--nproc-per-node=8 src/train.py job.yaml per_device_train_batch_size=2\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_yaml_keeps_its_encoding_and_is_rewritten_without_a_second_record(encoding):
    own = "# 训练\r\nmodel_name_or_path: model\r\ndataset: d\r\nper_device_train_batch_size: 4 # 批\r\n"
    Path("job.yaml").write_bytes(own.encode(encoding))
    for ranks in (2, 4):
        save(draft("job.yaml", "job.yaml", world_size=ranks, batch_size=1).files, True, like=None)
    launch = "FORCE_TORCHRUN=1 NPROC_PER_NODE=4 llamafactory-cli train job.yaml"
    expected = f"# hp-census launch: {launch}\r\n{own.replace(': 4', ': 1')}"
    assert Path("job.yaml").read_bytes() == expected.encode(encoding)


def test_a_deepspeed_file_that_fixes_the_batch_is_copied_and_not_changed():
    fixed = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    Path("ds.json").write_text(json.dumps(fixed))
    Path("job.yaml").write_text("model_name_or_path: model\ndataset: d\ndeepspeed: ds.json\nval_size: 0.1\n")
    found = draft("job.yaml", "new.yaml", world_size=2, batch_size=1)
    assert json.loads(found.files[Path("new.deepspeed.json")]) == fixed | {"train_micro_batch_size_per_gpu": "auto"}
    assert (found.job.batch_size, found.job.unpriced, found.keys["per_device_eval_batch_size"]) == (1, (), 1)


def test_a_job_in_another_folder_still_finds_its_files():
    for name in ("old", "new"):
        Path(name).mkdir()
    Path("model").rename("old/weights")
    Path("old/ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    Path("old/job.yaml").write_text("model_name_or_path: weights\ndataset: d\ndeepspeed: ds.json\n")
    found = draft("old/job.yaml", "new/job.yaml", world_size=2)
    assert found.keys == {
        "deepspeed": os.path.abspath("old/ds.json"),
        "model_name_or_path": os.path.abspath("old/weights"),
    }


def test_trl_leaves_accelerate_for_its_own_keys():
    Path("job.yaml").write_text("model_name_or_path: model\ndataset_name: d\naccelerate_config: zero2\nbeta: 0.1\n")
    found = draft("job.yaml", "new.yaml", fsdp=8)
    assert (found.job.fsdp, found.job.zero, found.command) == (8, 0, "trl dpo --config new.yaml")
    assert "# accelerate_config: zero2" in text_of(found)


@pytest.mark.parametrize("trainer", ["llamafactory", "ms-swift", "trl"])
@pytest.mark.parametrize(
    "flags",
    [
        {"lora": 4, "lora_targets": "q_proj", "lora_dropout": 0.1, "quantize": "nf4"},
        {"objective": "dpo", "precision": "pure", "seq_len": 96},
        {"precision": "mixed", "world_size": 2, "global_batch": 6, "optimizer_kernel": "foreach"},
        {"dtype": "float32", "recompute": "none", "device": "cpu"},
        {"zero": 3, "offload": "parameters", "world_size": 24},
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["job.yaml", "job.sh"])
def test_a_new_job_has_its_flags(trainer, flags, target):
    job = draft("model", target, trainer, flags).job
    assert {name: getattr(job, name) for name in flags if name not in ("global_batch", "optimizer_kernel")} == {
        name: value for name, value in read_flags(flags).items() if name not in ("global_batch", "optimizer_kernel")
    }
    assert job.micro_batches * job.batch_size * job.dp == flags.get(
        "global_batch", job.micro_batches * job.batch_size * job.dp
    )
    assert job.unpriced == ()


@pytest.mark.parametrize(
    ("trainer", "flags", "message"),
    [
        ("llamafactory", {"tp": 2}, "LLaMA-Factory cannot run this job with --tp 2"),
        ("trl", {"recompute": "selective"}, "--recompute selective"),
        ("llamafactory", {"fsdp": 2, "world_size": 4}, "--fsdp 2"),
        ("llamafactory", {"fsdp": 2, "global_batch": 8, "batch_size": 1, "grad_sync": "every"}, "--grad-sync every"),
        ("ms-swift", {"cp": 4}, "flash attention"),
        ("trl", {"objective": "grpo", "global_batch": 3}, "num_generations"),
        ("torchrun", {"precision": "master"}, "--precision master"),
        ("hyperparallel", {"lora": 8}, "--lora 8"),
    ],
)
def test_what_a_trainer_cannot_run_is_refused(trainer, flags, message):
    with pytest.raises(CensusError, match=message):
        draft("model", "job.sh" if trainer == "torchrun" else "job.yaml", trainer, flags)


def test_a_train_yaml_gains_the_entries_that_its_degrees_need():
    own = "model:\n  config_path: model\nplan_overrides: []\ndataset: {seq_len: 64}\n"
    Path("train.yaml").write_text(own)
    found = draft("train.yaml", "new.yaml", world_size=4, cp=2, cp_scheme="ulysses", ep=2, loss_chunk=32)
    assert (found.job.cp_scheme, found.job.ep, found.job.loss_chunk, found.job.unpriced) == ("ulysses", 2, 32, ())
    assert {"cp", "ep"} <= set(found.job.trainer.keys)


@pytest.mark.parametrize("name", ["my job; $(touch x)'.yaml", "-job.yaml"])
def test_a_name_stays_one_word_of_the_command(name):
    for trainer in ("llamafactory", "ms-swift", "trl"):
        assert Path(shlex.split(draft("model", name, trainer).command)[-1]) == Path(name)
        assert not shlex.split(draft("model", name, trainer).command)[-1].startswith("-")


def read_back(name):
    flags = read_record(name, {})
    return locate(name, flags, launch=Launch(accelerate=flags.pop("accelerate", None)))[1]


@pytest.mark.parametrize(
    ("trainer", "layout"),
    [
        *(
            (trainer, layout)
            for trainer in ("llamafactory", "ms-swift", "trl")
            for layout in ({"world_size": 1}, {"world_size": 16, "zero": 3}, {"fsdp": 16}, {"objective": "dpo"})
        ),
        ("trl", {"objective": "grpo", "seq_len": 1024, "world_size": 2}),
        ("hyperparallel", {"world_size": 16, "fsdp": 16}),
    ],
)
def test_a_yaml_is_read_back_from_its_launch_even_under_another_name(trainer, layout):
    found = draft("model", "job.yaml", trainer, {"device": "910b4"} | layout)
    save(found.files, False, like=None)
    assert f"# hp-census launch: {found.command}\n" in text_of(found)
    assert "--world-size" not in text_of(found)
    Path("job.yaml").rename("other.yaml")
    again = read_back("other.yaml")
    for name in ("ranks", "fsdp", "zero", "objective", "plan", "device", "seq_len", "unpriced"):
        assert getattr(again, name) == getattr(found.job, name)


@pytest.mark.parametrize("launcher", ["NPROC_PER_NODE=8 swift sft", "torchrun --nproc_per_node 8 swift/cli/sft.py"])
@pytest.mark.parametrize(("ranks", "listed"), [(2, ["0,1"]), (6, ["0,1,2,3,4,5"]), (8, []), (16, [])])
def test_ms_swift_sees_only_the_devices_that_its_new_ranks_use(launcher, ranks, listed):
    Path("run.sh").write_text(f"{launcher} --model model --dataset d --max_length 64\n")
    text = text_of(draft("run.sh", "new.sh", world_size=ranks))
    assert re.findall(r"ASCEND_RT_VISIBLE_DEVICES=(\S+)", text) == listed


def test_no_file_is_saved_if_one_of_them_exists():
    Path("b").write_text("mine")
    with pytest.raises(CensusError, match="b exists"):
        save({Path("a"): b"1", Path("b"): b"2"}, False, like=None)
    assert (sorted(os.listdir()), Path("b").read_text()) == (["b", "model"], "mine")


def test_a_failure_puts_back_what_was_replaced(monkeypatch):
    def replace(old, new, real=os.replace):
        if Path(new).name == "c":
            raise OSError(28, "No space left on device")
        real(old, new)

    Path("a").write_text("mine")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(CensusError, match="cannot write c: No space"):
        save({Path("a"): b"1", Path("b"): b"2", Path("c"): b"3"}, True, like=None)
    assert (sorted(os.listdir()), Path("a").read_text()) == (["a", "model"], "mine")


FACTORY = "model_name_or_path: model\ndataset: d\nper_device_train_batch_size: 1\n"
ON_EACH_NODE = '"${NODE_RANK:?}"', '"${MASTER_ADDR:?}"'


def test_another_stage_of_zero_keeps_the_rest_of_the_users_config():
    own = {"bf16": {"enabled": True}, "gradient_clipping": 0.3, "scheduler": {"type": "WarmupLR"}}
    Path("ds.json").write_text(json.dumps(own | {"gradient_accumulation_steps": 4, "zero_optimization": {"stage": 1}}))
    Path("job.yaml").write_text(f"{FACTORY}deepspeed: ds.json\n")
    found = draft("job.yaml", "new.yaml", flags={"world_size": 2}, zero=3)
    assert json.loads(found.files[Path("new.deepspeed.json")]).items() >= own.items()
    assert (found.job.zero, found.job.dtype, found.job.micro_batches) == (3, "bfloat16", 4)
    with pytest.raises(CensusError, match="would lose the scheduler"):
        draft("job.yaml", "new.yaml", flags={"world_size": 2}, fsdp=2)


@pytest.mark.parametrize(
    ("name", "sharding"), [("job.yaml", {"zero": 3}), ("job.yaml", {"zero": 0}), ("run.sh", {"fsdp": 4})]
)
def test_what_an_accelerate_config_said_of_the_training_outlives_it(name, sharding):
    config = "distributed_type: DEEPSPEED\nnum_processes: 4\nmixed_precision: bf16\n"
    Path("a.yaml").write_text(config + "deepspeed_config: {zero_stage: 1, gradient_accumulation_steps: 4}\n")
    Path("job.yaml").write_text(FACTORY)
    Path("run.sh").write_text("accelerate launch --config_file a.yaml src/train.py job.yaml\n")
    launch = Launch(accelerate="a.yaml" if name == "job.yaml" else None)
    origin = Origin(name, *locate(name, {}, None, launch), {}, {}, None, launch)
    job = Drafts(WRITERS["llamafactory"], origin, Path(f"new-{name}")).make(sharding).job
    assert {key: getattr(job, key) for key in sharding} == sharding
    assert (job.ranks, job.dtype, job.micro_batches) == (4, "bfloat16", 4)
    assert job.precision != "pure"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("NODE_RANK=0 MASTER_ADDR=127.0.0.1 NPROC_PER_NODE=8 swift sft --model model --dataset d", ON_EACH_NODE),
        ("NODE_RANK=$1 MASTER_ADDR=head NPROC_PER_NODE=8 swift sft --model model --dataset d", ("=$1 ", "=head ")),
        ("R=0\ntorchrun --standalone --nproc_per_node 8 --node_rank $R src/train.py job.yaml", ON_EACH_NODE),
        ("torchrun --nproc_per_node 8 --rdzv_endpoint localhost:0 src/train.py job.yaml", ON_EACH_NODE[1:]),
    ],
)
def test_a_script_for_more_nodes_loses_what_suits_only_one(script, expected):
    Path("job.yaml").write_text(FACTORY)
    Path("run.sh").write_text(f"{script}\n")
    found = draft("run.sh", "new.sh", world_size=16)
    assert (found.nodes, found.job.ranks) == (2, 16)
    assert all(each in text_of(found) for each in expected)
    assert not re.search(r"standalone|localhost|127\.0|=0\s", text_of(found))


@pytest.mark.parametrize(
    ("job", "rank"),
    [
        ("model: model\ndataset: d\nENV: {NODE_RANK: 0}", "NODE_RANK="),
        ("model_name_or_path: model\ndataset_name: d\nnode_rank: 0", "--node_rank "),
    ],
)
def test_the_command_overrides_a_files_fixed_rank_of_a_node(job, rank):
    Path("job.yaml").write_text(job)
    assert rank + ON_EACH_NODE[0] in draft("job.yaml", "new.yaml", world_size=16).command


@pytest.mark.parametrize(
    ("launcher", "command", "note"),
    [
        ("#SBATCH -N 1\nsrun torchrun --nproc_per_node 8", "sbatch", "#SBATCH"),
        ("deepspeed --num_gpus 8", "bash", "hostfile"),
    ],
)
def test_a_script_that_starts_its_own_nodes_is_launched_once(launcher, command, note):
    Path("job.yaml").write_text(FACTORY)
    Path("run.sh").write_text(f"{launcher} src/train.py job.yaml\n")
    found = draft("run.sh", "new.sh", world_size=16)
    assert (found.command, found.nodes) == (f"{command} new.sh", 1)
    assert note in found.notes[0]


def test_a_launcher_file_gets_its_whole_path_where_a_relative_one_would_not_hold():
    Path("sub").mkdir()
    Path("sub/run.sh").write_text(f'cd "$(dirname "$0")"\nswift sft --model {Path("model").absolute()} --dataset d\n')
    assert draft("sub/run.sh", "sub/new.sh", fsdp=2, world_size=2).keys["fsdp"] == os.path.abspath("sub/new.fsdp2.json")
    with pytest.raises(CensusError, match="from its own folder"):
        draft("sub/run.sh", "new.sh")
    for target, expected in (("../job.yaml", os.path.abspath("../job")), ("sub/job.yaml", "sub/job")):
        assert draft("model", target, "trl", {"zero": 2}).keys["deepspeed"] == f"{expected}.deepspeed.json"


def test_llamafactorys_command_is_given_no_argument_with_a_space():
    Path("model").rename("my model")
    assert "llamafactory-cli" not in text_of(draft("my model", "job.sh", "llamafactory", {"world_size": 2}))
    Path("run.sh").write_text("NPROC_PER_NODE=2 llamafactory-cli train --model_name_or_path llama --dataset d\n")
    with pytest.raises(CensusError, match="at each space"):
        draft("run.sh", "my run.sh", zero=2)


def test_a_new_job_has_what_its_trainer_needs_to_start_and_to_save():
    assert draft("model", "job.yaml", "trl", {"lora": 4}).job.lora_dropout == 0  # PEFT refuses any on experts.
    assert "--output output" in text_of(draft("model", "job.sh", "torchrun"))
    assert "template" in draft("qwen3_vl", "job.yaml", "llamafactory", {"images": 1}).blanks


@pytest.mark.parametrize(
    ("keys", "command"),
    [("model_name_or_path: model\ndataset_name: d", "`trl sft`"), ("model: model\ndataset: d", "`swift pt`")],
)
def test_a_guess_at_the_command_is_stated(keys, command):
    Path("job.yaml").write_text(keys)
    assert command in draft("job.yaml", "new.yaml").notes[0]


def test_a_recorded_config_that_is_not_on_this_machine_gives_way_to_the_jobs_own_model():
    for folder, expected in (("model", True), ("gone", False)):
        Path("job.yaml").write_text(f"# hp-census: --config {os.path.abspath(folder)}\nmodel: model\n")
        assert ("config" in read_record("job.yaml", {})) == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("exec swift sft", "exec env NPROC_PER_NODE=8 swift sft"),
        ('S=(swift sft)\n"${S[@]}"', 'S=(swift sft)\nNPROC_PER_NODE=8 "${S[@]}"'),
        ("conda run -n swift swift sft", "conda run -n swift env NPROC_PER_NODE=8 swift sft"),
        ("python3 -u -m swift.cli.sft", "python3 -u -m torch.distributed.run --nproc_per_node 8 -m swift.cli.sft"),
        (
            'CUDA_VISIBLE_DEVICES="${CARDS:-0,1}" NPROC_PER_NODE=2 swift sft',
            'CUDA_VISIBLE_DEVICES="${CARDS:-0,1,2,3,4,5,6,7}" NPROC_PER_NODE=8 swift sft',
        ),
    ],
)
def test_the_ranks_reach_the_program_that_starts_them(before, after):
    Path("run.sh").write_text(f"{before} --model model --dataset d\n")
    assert text_of(draft("run.sh", "new.sh", world_size=8)) == f"{after} --model model --dataset d\n"
