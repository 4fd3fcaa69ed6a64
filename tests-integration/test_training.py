"""Fused models in real training on one rank, against stock ones."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from modules_support import VOCABULARY, assert_same_results, fused_copy, tiny_model, training_step
from training_support import FAMILIES, LENGTH, as_dataset, fused_kinds, padded_batch, with_operators

import hp_modules

every_family = pytest.mark.parametrize("family", FAMILIES)
LOAD_WITHOUT_US = """
import sys
sys.modules.update(dict.fromkeys(["hp_eager", "hp_ops", "hp_modules", "hp_census", "hp_omni_compat"]))
import torch, transformers
for folder in sys.argv[1:]:
    model, keys = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(keys.values()), keys
    tokens, logits = torch.load(f"{folder}/expected.pt")
    torch.testing.assert_close(model(tokens).logits, logits, atol=1e-4, rtol=1e-4)
    print(model.config.model_type)
"""


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer_for(model, folder, **changes):
    arguments = {
        "use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1,
        "max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2,
        "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1.0,
    }  # fmt: skip
    rows = as_dataset(padded_batch(8))
    arguments = transformers.TrainingArguments(folder, **arguments | changes)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def outcome(trainer):
    history = {name: torch.tensor(logged(trainer, name)) for name in ("loss", "grad_norm", "eval_loss")}
    return trainer.model.state_dict() | history


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=r".*\.(q|q_b|up|down)_proj")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "lora"), [*((family, False) for family in FAMILIES), ("qwen3", True), ("deepseek_v4", True)]
)
def test_trainer_accumulates_recomputes_evaluates_saves_and_resumes(family, lora, tmp_path):
    def start(name, model, **changes):
        options = {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 2, **changes}
        return trainer_for(with_lora(model) if lora else model, tmp_path / name, **options)

    stock = start("stock", tiny_model(family))
    stock.train()
    fused = start("fused", fused_copy(tiny_model(family)), save_strategy="steps", save_steps=1)
    _, operators = with_operators(fused.train)

    # Fused or not, Trainer does not itself read back weights that were renamed for saving, such as the experts'.
    # It also fails on DeepSeek-V4's config.json, which it opens only for a version number.
    checkpoint = tmp_path / "fused" / "checkpoint-1"
    model = tiny_model(family) if lora else transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    (checkpoint / "config.json").unlink(missing_ok=True)
    resumed = start("resumed", fused_copy(model))
    _, after_resuming = with_operators(resumed.train, str(checkpoint))

    assert [len(logged(fused, name)) for name in ("loss", "eval_loss")] == [2, 1]
    assert_same_results(outcome(fused), outcome(stock))
    assert_same_results(outcome(resumed), outcome(fused), tolerance=1e-6)
    assert fused_kinds(operators) == FAMILIES[family]
    assert after_resuming["linear_cross_entropy_forward"] == 2  # only the second step ran
    # Four micro-batches, each forward and recomputed, and one batch of evaluation.
    attention = "sparse_attention" if family == "deepseek_v4" else "rotary_mul_qk"
    assert operators[f"{attention}_forward"] * 4 == operators[f"{attention}_backward"] * 9 > 0


@every_family
def test_trainer_under_bf16_autocast_is_as_close_to_fp32_as_stock(family, tmp_path):
    def update(model, bf16):
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        trainer = trainer_for(model, tmp_path, bf16=bf16, max_steps=1)
        _, operators = with_operators(trainer.train)
        AcceleratorState._reset_state(reset_partial_state=True)
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before, operators

    exact, _ = update(tiny_model(family), bf16=False)
    stock, _ = update(tiny_model(family), bf16=True)
    fused, operators = update(fused_copy(tiny_model(family)), bf16=True)
    assert 1e-3 * exact.norm() < (fused - exact).norm() < 1.5 * (stock - exact).norm()
    assert fused_kinds(operators) == FAMILIES[family]


@pytest.mark.parametrize("option", ["label_smoothing_factor", "compute_loss_func"])
def test_a_trainer_that_computes_the_loss_itself_gets_the_logits(option, tmp_path):
    outcomes = []
    for model in (tiny_model("qwen3"), fused_copy(tiny_model("qwen3"))):
        if option == "label_smoothing_factor":
            trainer = trainer_for(model, tmp_path, label_smoothing_factor=0.1)
        else:
            trainer = trainer_for(model, tmp_path)
            trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits.square().mean()
        trainer.train()
        outcomes.append(outcome(trainer))
    assert_same_results(*outcomes)


def test_fusing_the_decoder_alone_keeps_the_logits():
    model = tiny_model("qwen3")
    hp_modules.fuse(model.model, quiet=True)
    output, operators = with_operators(model, **padded_batch(2))
    assert output.logits.shape == (2, LENGTH, VOCABULARY)
    assert fused_kinds(operators) == FAMILIES["qwen3"] - {"linear_cross_entropy"}


@every_family
def test_fifty_steps_follow_the_stock_loss_curve(family):
    def curve(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
        starts = torch.randint(32, (50, 2, 1), generator=torch.Generator().manual_seed(2))
        for tokens in (starts + torch.arange(LENGTH)) % 32 + 1:  # counting, which can be learnt
            losses.append(training_step(model, {"input_ids": tokens, "labels": tokens, "use_cache": False})["loss"])
            optimizer.step()
        return torch.stack(losses)

    stock, fused = curve(tiny_model(family)), curve(fused_copy(tiny_model(family)))
    print(f"{family}: {stock[0]:.3f} -> {stock[-1]:.3f}, at most {(fused / stock - 1).abs().max():.1e} apart")
    assert stock[-1] < stock[0] / 2
    torch.testing.assert_close(fused, stock, rtol=1e-3, atol=0)


def test_inductor_compiles_a_whole_step_around_our_operators():
    torch.compiler.reset()
    stock = tiny_model("qwen3", num_hidden_layers=1)
    fused, inputs = fused_copy(stock), padded_batch(2) | {"use_cache": False}
    fused.compile(fullgraph=True)
    assert_same_results(training_step(fused, inputs), training_step(stock, inputs))
    # A dispatch mode would turn the compiled code off. The profiler sees what that code calls.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        training_step(fused, inputs)
    names = {event.name for event in profile.events()}
    assert "CompiledFunctionBackward" in names
    ours = fused_kinds(name.removeprefix("hp::") for name in names if name.startswith("hp::"))
    assert ours == FAMILIES["qwen3"] - {"attention"}  # That goes to torch's own fused kernel.


def test_a_fused_checkpoint_loads_where_our_packages_cannot_be_imported(tmp_path):
    tokens = padded_batch(1)["input_ids"][:, :-1]
    for family in FAMILIES:
        trainer = trainer_for(fused_copy(tiny_model(family, tie_word_embeddings=True)), tmp_path, max_steps=1)
        trainer.train()
        trainer.save_model(tmp_path / family)
        torch.save((tokens, trainer.model.eval()(tokens).logits), tmp_path / family / "expected.pt")
        assert not [file for file in (tmp_path / family).glob("*.json") if "hp_" in file.read_text()]
    command = [sys.executable, "-c", LOAD_WITHOUT_US, *(tmp_path / family for family in FAMILIES)]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split() == list(FAMILIES)
