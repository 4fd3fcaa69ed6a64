"""Shell scripts as jobs. Bash itself is the reference for what a command is given."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._inputs.job_file import Launch
from hp_census._inputs.locate import locate
from hp_census._inputs.scripts.commands import read_script
from hp_census._inputs.scripts.shell import commands_of
from hp_census._inputs.scripts.source import Source

SWIFT = "swift sft --model model --dataset chat.jsonl --max_length 64"
SWIFT_YAML = {"model": "model", "dataset": ["chat.jsonl"], "max_length": 64}
FACTORY_YAML = {"model_name_or_path": "model", "dataset": "chat", "bf16": True, "cutoff_len": 64}
FSDP2 = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
FSDP_IS_WRITTEN = "what line 1 writes to 'fsdp.yaml'"
HYPERPARALLEL_YAML = {"model": {"pretrained_model_name_or_path": "model"}, "dataset": {"seq_length": 64}}
WHOLE = """#!/usr/bin/env bash
# Größe: 两张卡
set -euo pipefail
source /usr/local/Ascend/ascend-toolkit/set_env.sh
ranks=${RANKS:-2}
export HCCL_CONNECT_TIMEOUT=600
LORA=(--lora_rank 16   # the rank
      --target_modules q_proj v_proj)

NPROC_PER_NODE=$ranks \\
ASCEND_RT_VISIBLE_DEVICES=0,1 \\
swift sft \\
    --model model \\
    --dataset 'chat.jsonl#500' "$HOME/other data.jsonl" \\
    --system "You're helpful; say \\"hi\\" # now" \\
    --max_length=$((2 * 32)) \\
    "${LORA[@]}" \\
    --gradient_accumulation_steps $(expr 16 / $ranks) \\
    --output_dir out/$(date +%F) \\
    --use_galore True \\
    --deepspeed zero2 2>&1 | tee log.txt
"""
TWIN = SWIFT_YAML | {"lora_rank": 16, "target_modules": ["q_proj", "v_proj"], "gradient_accumulation_steps": 8}
TWIN |= {"use_galore": True, "deepspeed": "zero2"}
TWIN |= {"ENV": {"NPROC_PER_NODE": 2, "ASCEND_RT_VISIBLE_DEVICES": "0,1"}}


@pytest.fixture
def write(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama", **SMALL_MODELS["llama"]}))
    (tmp_path / "lf.yaml").write_text(yaml.safe_dump(FACTORY_YAML))
    (tmp_path / "swift.yaml").write_text(yaml.safe_dump(SWIFT_YAML | {"ENV": {"NPROC_PER_NODE": 8}}))
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(HYPERPARALLEL_YAML))
    accelerate = {"distributed_type": "FSDP", "num_processes": 4, "fsdp_config": FSDP2}
    (tmp_path / "fsdp.yaml").write_text(yaml.safe_dump(accelerate))

    def write(content, name="run.sh"):
        content = yaml.safe_dump(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def job_of(path, accelerate=None, **flags):
    job = locate(str(path), flags, launch=Launch(accelerate=accelerate))[1]
    return job, job.notes, job.unpriced, job.trainer and job.trainer.name


@pytest.mark.skipif(shutil.which("bash") is None, reason="bash is the reference")
@pytest.mark.parametrize(
    "text",
    [
        r"""show a\ b 'c  $d' "e \" \$f \n" g"h"'i' '' "" a#b # no""",
        'show one \\\n  two,\\\nthree "a \\\nb\nc" \\\n\necho >/dev/null',
        'A="x  y"; E=; show $A "$A" a${A}b "<$A $A>" $E "$E" "$ A"',
        'E=; show ${U:-a b} "${U:-a  b}" ${E:-c} ${E-d} ${U:+e} ${E+f} ${U:-${V:-"g h"}} ${W:=i} $W "${U:-}"',
        'R=(a "b c"\n# no\nd); R+=(e); N=(); show "${R[@]}" ${R[@]} "${R[*]}" ${R[1]} $R ${#R[@]} "${N[@]}" "$@" $#',
        "A=7; B=-2; show $((A / B)) $((A % B)) $(( (A + 1) * $B )) ${U:-$(((A + B) * 2))} $(expr $A \\* 3) $((A > 1))",
        "A=1; A+=2; (A=3); echo | A=4; A=5 true; B=$A; A=6; show $A $B",
        "A=1; A=2 B=$A show $A",
        'A=npu; if [ "$A" = gpu ]; then B=1; elif [[ $A == n* && 2 -gt 1 ]]; then B=2; else B=3; fi; show $B',
        'if [ -z "$U" ]; then U=4; fi; [ -n "$V" ] && U=5; test $U -eq 4 || U=6; ! ((U > 4)) && U+=x; show $U',
        "A=b; case $A in a|c) B=1;; b*) B=2;; *) B=3;; esac; show $B ${A^^} ${#A}",
        'f() { local A=$1; shift; B=$A$1; return; B=no; }; A=0; f 1 2; g() { show "$A" "$@"; }; g $B',
        "for i in 1 2 3 4; do [ $i = 2 ] && continue; [ $i = 4 ] && break; A+=$i; done; show $A",
        "while [ $# -gt 0 ]; do A=1; shift; done; set -- x y; show ${A:-2} $2 ${3:-z}",
        'D="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; show "$D/a" $(dirname $0)',
        "C='show --a 1'; $C 2>/dev/null --b 2 | cat",
        "cat >/dev/null <<EOF\nshow no\nEOF\nshow yes; exit; show no",
        "A=1 \\\nB=2\n\n# no\nshow ${A:-3} ${B:-4}",
        "A=0; true || A=1 B=2\nif false; then A=3 B=4\nelse B=5; fi; A=6 show $A $B",
        "A=1; export A=2 B=$A \\\n\ntrue\n\\\nshow $A $B",
        "show a \\\n `# 学习率` \\\n b `# no` $(: no) $(false && echo no) $(echo no >&2; echo c)",
        "G=0,1,2; IFS=,; R=($G); J=\"${R[*]}\"; IFS=$' \\n'; show ${#R[@]} $J $(seq -s, 0 $((1 + 2))) n",
        'R=4; while getopts r: o; do R=$OPTARG; done; E=1+2; S="X=5 Y=6"; export $S; show $R $((E * 2)) $Y',
        "A=1; A=2 && true 2>&1 | cat; cat <<E >/dev/null && show $A\nno\nE",
    ],
)
def test_a_command_gets_the_words_that_bash_gives_it(write, text):
    path = write(text)
    prelude = 'show() { printf "%s\\0" "$@"; }; export -f show; bash "$0"'
    printed = subprocess.run(["bash", "-c", prelude, path], env={"PATH": os.environ["PATH"]}, capture_output=True)
    [command] = [each for each in commands_of(Source(path), on_npu=True) if each.words[0].text == "show"]
    assert [word.text for word in command.words[1:]] == printed.stdout.decode().split("\0")[:-1]
    assert not [word for word in command.words if word.cause]


def test_a_script_and_its_yaml_twin_give_the_same_json(write):
    script, twin = (census(path, remedy=False).to_dict() for path in (write(WHOLE), write(TWIN, "job.yaml")))
    assert script == twin
    assert script["unpriced"] == ["use_galore: true"]
    assert [script["settings"][name] for name in ("world_size", "zero", "lora", "seq_len")] == [2, 2, 16, 64]


@pytest.mark.parametrize(
    ("text", "twin", "flags"),
    [
        (SWIFT.replace("sft", "rlhf"), SWIFT_YAML | {"rlhf_type": "dpo"}, {}),
        (
            f"{SWIFT} --no_gradient_checkpointing --packing",
            SWIFT_YAML | {"gradient_checkpointing": False, "packing": True},
            {},
        ),
        ("NPROC_PER_NODE=2 swift pt swift.yaml --max-length 32", SWIFT_YAML | {"max_length": 32}, {"world_size": 2}),
        (f"NPROC_PER_NODE=2\n{SWIFT}", SWIFT_YAML, {}),
        (f"set -a; NPROC_PER_NODE=2; NNODES=3\n{SWIFT}", SWIFT_YAML, {"world_size": 6}),
        (f"NPROC_PER_NODE=2 \\\nNNODES=2\n{SWIFT}", SWIFT_YAML, {}),
        (f"export NNODES=2; unset NNODES; NNODES=3; (set -a); NPROC_PER_NODE=2\n{SWIFT}", SWIFT_YAML, {}),
        (f"export NPROC_PER_NODE=2; env -u NPROC_PER_NODE $CONDA_PREFIX/bin/{SWIFT}", SWIFT_YAML, {}),
        (f'eval "$(conda shell.bash hook)"; conda run -n swift {SWIFT}', SWIFT_YAML, {}),
        (f"{SWIFT} --lora_dropout 1e-1", SWIFT_YAML | {"lora_dropout": 0.1}, {}),
        ("torchrun --nproc 4 --nnode=2 src/train.py lf.yaml", FACTORY_YAML, {"world_size": 8}),
        ("cat lf.yaml; cp lf.yaml out/lf.yaml; lmf train lf.yaml >log; rm lf.yaml", FACTORY_YAML, {}),
        (
            "#!/bin/bash\n#SBATCH -J a -N 3\n#SBATCH --gres=gpu:a100:2  # --nodes=9\n##SBATCH --nodes=5\n"
            f"NNODES=${{SLURM_NNODES:-1}} NPROC_PER_NODE=${{SLURM_GPUS_ON_NODE:-8}} srun {SWIFT}",
            SWIFT_YAML,
            {"world_size": 6},
        ),
        (f"nohup env NPROC_PER_NODE=2 {SWIFT} >log 2>&1 &", SWIFT_YAML, {"world_size": 2}),
        (f"CUDA_VISIBLE_DEVICES=3 {SWIFT} --tuner_type full", SWIFT_YAML | {"tuner_type": "full"}, {"world_size": 1}),
        (
            f"torchrun --nnodes=2 --nproc_per_node 4 --node_rank $RANK $ROOT/swift/cli/sft.py {SWIFT[10:]}",
            SWIFT_YAML,
            {"world_size": 8},
        ),
        (f"deepspeed --include a:0,1@b:2,3 swift/cli/sft.py {SWIFT[10:]}", SWIFT_YAML, {"world_size": 4}),
        (
            "NPROC_PER_NODE=2 megatron sft --model model --dataset a --max_length 64 --tensor_model_parallel_size 2",
            SWIFT_YAML | {"tensor_model_parallel_size": 2, "ENV": {"NPROC_PER_NODE": 2}},
            {},
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1,2 lmf train lf.yaml cutoff_len=32",
            FACTORY_YAML | {"cutoff_len": 32},
            {"world_size": 3},
        ),
        ("llamafactory-cli train --model_name_or_path model --dataset chat --bf16 --cutoff_len 64", FACTORY_YAML, {}),
        ("accelerate launch --config_file fsdp.yaml src/train.py lf.yaml", FACTORY_YAML, {"accelerate": "fsdp.yaml"}),
        (
            "accelerate launch --num_processes 2 --use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy "
            "TRANSFORMER_BASED_WRAP -m llamafactory.launcher lf.yaml",
            FACTORY_YAML,
            {"accelerate": "fsdp.yaml", "world_size": 2},
        ),
        (
            "trl sft --model_name_or_path model --dataset_name chat --max_length 64 --num_processes 2",
            {"model_name_or_path": "model", "dataset_name": "chat", "max_length": 64, "num_processes": 2},
            {},
        ),
        (
            "python -m torch.distributed.run --nproc-per-node 4 -m my.train train.yaml --fsdp_config.dp_shard_size=4",
            HYPERPARALLEL_YAML | {"fsdp_config": {"dp_shard_size": 4}},
            {"world_size": 4},
        ),
    ],
)
def test_a_command_reads_as_its_twin(write, text, twin, flags):
    assert job_of(write(text)) == job_of(write(twin, "job.yaml"), **flags)


def test_paths_start_where_the_script_goes_and_beside_its_job(write, tmp_path):
    (tmp_path / "repository/jobs").mkdir(parents=True)
    write({"zero_optimization": {"stage": 2}}, "repository/jobs/zero.yaml")
    write(FACTORY_YAML | {"deepspeed": "zero.yaml"}, "repository/jobs/a.yaml")
    assert job_of(write("cd repository && lmf train jobs/a.yaml"))[0].zero == 2


@pytest.mark.parametrize("goes", ["cd other", "pushd other; pushd /tmp; popd"])
def test_after_cd_a_file_of_the_same_name_in_the_reader_s_folder_is_not_taken(write, tmp_path, monkeypatch, goes):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    write(FACTORY_YAML | {"cutoff_len": 32, "deepspeed": "zero.yaml"}, "other/lf.yaml")
    for name, stage in (("zero.yaml", 1), ("other/zero.yaml", 3)):
        write({"zero_optimization": {"stage": stage}}, name)
    job = job_of(write(f"{goes}\nlmf train lf.yaml"))[0]
    assert (job.seq_len, job.zero) == (32, 3)


def test_our_example_s_flags_are_the_census_s(write):
    path = write(
        "torchrun --nproc-per-node 4 docs/examples/fsdp2.py --model model --lr 1 --seq-len 1k --cp 2 --plan none"
    )
    job = job_of(path)[0]
    assert (job.ranks, job.fsdp, job.cp, job.seq_len, job.plan.name, job.unpriced) == (4, 4, 2, 1024, "none", ())


def test_overrides_become_nested_keys_and_a_script_finds_the_job_s_device(write):
    path = write(
        "D=${D:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}\n"
        'A="a.files=$HOME/x a.n=2"\nray job submit -- python3 -m verl.trainer.main_ppo $A +a.b=[1,2] c=$D "$@"'
    )
    script = read_script(path)
    assert (script.trainer, script.task, script.unpriced) == ("verl", "main_ppo", ())
    assert script.document == {"a": {"files": "$HOME/x", "n": 2, "b": [1, 2]}, "c": "npu"}
    assert read_script(path, on_npu=False).document["c"] == "gpu"
    chooses = read_script(write("torchrun -m verl.trainer.sft_trainer engine=megatron engine.x=1"))
    assert chooses.document == {"defaults": [{"engine": "megatron"}], "engine": {"x": 1}}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("run", WHOLE.encode()),
        ("run.txt", WHOLE.partition("\n")[2].encode()),
        ("RUN.SH", WHOLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("run", WHOLE.replace("\\\n", "\\ \t\n").replace("\n", "\r\n").encode("utf-16")),
        ("run.sh", WHOLE.replace("\n", "\r").encode("gbk", "replace") + b"\x1a"),
        ("run.sh", WHOLE.replace("    ", "\xa0\t").replace(" 2>&1 | tee log.txt\n", " \\").encode()),
    ],
    ids=range(6),
)
def test_a_script_as_people_save_it_reads_like_a_clean_one_and_keeps_its_places(write, name, saved):
    assert job_of(write(saved, name)) == job_of(write(TWIN, "job.yaml"))
    script = read_script(write(saved, name))
    assert script.text.encode(script.encoding, "surrogateescape") == saved
    places = {**script.arguments, **script.variables}
    written = [script.text[slice(*places[key].value)] for key in ("max_length", "target_modules", "NPROC_PER_NODE")]
    assert written == ["$((2 * 32))", "q_proj v_proj", "$ranks"]
    assert script.text[slice(*places["lora_rank"].whole)] == "--lora_rank 16"
    assert script.text[slice(*script.command)].split()[:2] == ["swift", "sft"]
    assert script.text[: script.command.end].endswith("zero2")


def test_nothing_is_run_and_the_reader_s_environment_stays_out(write, tmp_path, monkeypatch):
    for name in ("NPROC_PER_NODE", "LENGTH"):
        monkeypatch.setenv(name, "8")
    text = (
        f"touch {tmp_path}/a\n{SWIFT} --max_length ${{LENGTH:-32}} --run_name $(touch {tmp_path}/b)`touch {tmp_path}/c`"
    )
    job = job_of(write(text))[0]
    assert (job.seq_len, job.world_size, job.unpriced) == (32, None, ())
    assert not [name for name in "abc" if (tmp_path / name).exists()]


@pytest.mark.parametrize(
    "text",
    [
        f"export TOKEN=hush DATABASE=postgres://me:hush@host MINE=hush\n{SWIFT} --api_key hush --notify https://a/hush",
        f"""{SWIFT} --judge '[{{"api_key": "hush"}}, 1]'\n  --hub_token=hush""",
        "MINE=hush lmf train lf.yaml --hub_token hush wandb_api_key=hush",
        f'hf auth login --token hush || MORE="--a 1"; {SWIFT} $MORE',
    ],
)
def test_a_script_s_secrets_stay_out_of_what_is_reported(write, text):
    job, notes, unpriced, _ = job_of(write(text))
    assert "***" in str(unpriced)
    assert "hush" not in str((job, notes, unpriced))


@pytest.mark.parametrize(
    ("text", "words", "flags"),
    [
        (
            f"N=$(cat n)\n{SWIFT} --max_length $((N * 2))",
            r"max_length depends on `\$\(cat n\)` on line 1",
            {"seq_len": 8},
        ),
        (f"NPROC_PER_NODE=$(nproc) {SWIFT}", r"--world-size depends on `\$\(nproc\)`", {"world_size": 2}),
        ("torchrun --nnodes $N src/train.py lf.yaml", r"--world-size depends on `\$N`", {"world_size": 2}),
        (f"R=4\nif [ -f x ]; then R=8; fi\n{SWIFT} --lora_rank $R", r"`\[ -f x \]` on line 2", {"lora": 8}),
        (f"R=4; read R; {SWIFT} --lora_rank $R", "`read R`", {"lora": 8}),
        (f"R=4; f() {{ ls && return; R=8; }}; f; {SWIFT} --lora_rank $R", "`ls`", {"lora": 8}),
        (f"R=4; while ls; do {SWIFT} --lora_rank $R; R=8; done", "`while ls", {"lora": 8}),
        (f"if [ $# -lt 1 ]; then exit 1; fi; {SWIFT} --lora_rank $1", r"lora_rank depends on `\$1`", {"lora": 8}),
        (f'[ -z "$R" ] && exit 2; {SWIFT} --lora_rank $R', r"lora_rank depends on `\$R`", {"lora": 8}),
        (f"{SWIFT} --lora_rank $([ -f x ] && echo 4)", r"lora_rank depends on `\$\(\[ -f x", {"lora": 8}),
        (f"CUDA_VISIBLE_DEVICES=$1 {SWIFT}", r"--device-map depends on `\$1`", {"device_map": 1}),
        (f"#SBATCH --time 1\nNNODES=${{SLURM_NNODES:-1}} {SWIFT}", "depends on Slurm's", {"world_size": 2}),
        ("cat >new.yaml <<E\nstage: sft\nE\nlmf train new.yaml", "the job is what line 1 writes to 'new.yaml'", None),
        (f'python prepare.py\nsrun -N 2 bash -c "{SWIFT}"', "line 2: what 'bash' runs is not read", None),
        (f"docker run --rm image {SWIFT}", "line 1: what 'docker' runs is not read", None),
        ("R=4 ./jobs/train.sh", "line 1: what 'train.sh' runs is not read", None),
        (f"{SWIFT} --tuner_type $1", r"tuner_type depends on `\$1`", None),
        (f"{SWIFT} --model $MODEL", r"the model depends on `\$MODEL` on line 1.*--config", None),
        (f"{SWIFT}\nswift infer\nlmf train lf.yaml", "line 3: 'lmf train' is a second training command.*line 1", None),
        (f"for r in 4 8; do {SWIFT} --lora_rank $r; done", "second training command, since a loop", None),
        (f"echo {SWIFT}\n# {SWIFT}\nswift infer", "no training command", None),
        ("torchrun --nproc_per_node 2 mine.py --a 1", "'mine.py' is no trainer", None),
        ("$RUN --a 1", r"the command depends on `\$RUN`", None),
        ("lmf train gone.yaml", "names the job 'gone.yaml'", None),
        (f"{SWIFT} \\\n --adapters <path> --seed 1", "line 2: <path> has to be filled in", None),
        (f"\n{SWIFT} --system 'open", "line 2: this is not valid shell", None),
    ],
)
def test_what_cannot_be_read_gets_one_line_that_names_it(write, text, words, flags):
    with pytest.raises(CensusError, match=words) as error:
        job_of(write(text))
    assert "\n" not in str(error.value)
    if flags is not None:
        assert job_of(write(text), **flags)[0].unpriced == ()


@pytest.mark.parametrize(
    ("text", "item"),
    [
        (f"{SWIFT} $MORE", "the argument '$MORE', which depends on `$MORE` on line 1"),
        (f"{SWIFT}\n  --tuner_type full", "'--tuner_type' on line 2, which the line before does not continue to"),
        (
            f"{SWIFT} \\\n# --seed 1 \\\n --packing 1",
            "'--packing' on line 3, which the line before does not continue to",
        ),
        (f". ./settings.sh\n{SWIFT}", "what './settings.sh' sets, which line 1 sources"),
        (f"export M=model NEW=1 MY_API_KEY=x\n{SWIFT} --model $M", "ENV.NEW: 1"),
        ("HCCL_BUFFSIZE=1024 lmf train lf.yaml", "HCCL_BUFFSIZE=1024 in the environment"),
        (f"export ACCELERATE_USE_FSDP=true; echo $ACCELERATE_USE_FSDP; {SWIFT}", "ENV.ACCELERATE_USE_FSDP: true"),
        (f"export $(xargs <.env)\n{SWIFT}", "what '$(xargs <.env)' sets, on line 1"),
        (f"$START {SWIFT}", "the launcher '$START', which depends on `$START` on line 1"),
        (f"{SWIFT} --output_dir o $(cat a)", "the argument '$(cat a)', which depends on `$(cat a)` on line 1"),
        (f"{SWIFT} --output_dir o \u2014tuner_type full", "the arguments '\u2014tuner_type full'"),
        ("sed -i s/64/4096/ ./lf.yaml\nlmf train lf.yaml", "what line 1 writes to 'lf.yaml'"),
        ("cat <<E | tee lf.yaml\nstage: sft\nE\nlmf train lf.yaml", "what line 1 writes to 'lf.yaml'"),
        ("echo a >>fsdp.yaml\naccelerate launch --config_file fsdp.yaml src/train.py lf.yaml", FSDP_IS_WRITTEN),
    ],
)
def test_what_is_not_priced_is_listed(write, text, item):
    assert job_of(write(text))[0].unpriced == (item,)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * 300_000, "larger than 256 KiB"),
        ("echo " + "$(" * 20_000 + ")" * 20_000, "nested too deeply"),
        ("f() { f; }; f", "nested too deeply"),
        ("A=ab\n" + "A=$A$A\n" * 60, "expands too much"),
        ("A=(a)\n" + 'A+=("${A[@]}")\n' * 60, "expands too much"),
        ("for a in 1 2 3 4 5 6 7 8; do " * 9 + ":" + "; done" * 9, "repeats or expands"),
        ("A=(" + "a " * 3000 + ")\n" + "B=${#A[@]}\n" * 3000, "repeats or expands"),
    ],
    ids=range(7),
)
def test_a_huge_script_is_refused(write, text, words):
    with pytest.raises(CensusError, match=words):
        read_script(write(text))
