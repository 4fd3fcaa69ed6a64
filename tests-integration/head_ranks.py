"""One of two gloo ranks: `python head_ranks.py RANK FOLDER`. Runs the loss with a head that the ranks share.

Each check compares with plain torch or the stock model on this rank alone. The file saves each one's failure, or None.
"""

import datetime
import functools
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from modules_support import RecordShapes, assert_same_results, batch, kernel_calls, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hp_eager
import hp_modules
from hp_ops._conformance.compare import outputs_of
from hp_ops._ops.linear_log_probs.chunks import logits_dtype
from hp_ops.layers import head_divergence, head_log_probs, head_loss

CLASSES = 101  # The ranks' shares differ in size.
INPUTS = batch(length=40)
INPUTS["labels"] = INPUTS["labels"].masked_fill(INPUTS["labels"] % 5 == 0, -100)


def operator(folder, tokens=150, dtype=torch.float32, tolerance=1e-5, backend="torch", ignored=4, spread=1, **options):
    torch.manual_seed(0)
    whole = [
        each.to(dtype)
        for each in (torch.randn(tokens, 24), spread * torch.randn(CLASSES, 24) / 5, torch.randn(CLASSES))
    ]
    whole[1][70], whole[2][70] = whole[1][3], whole[2][3]  # This is a tie across the ranks.
    labels = torch.randint(CLASSES, (tokens,))
    labels[::ignored] = -100
    exact = [each.double().requires_grad_() for each in whole]
    expected = hp_eager.linear_cross_entropy(*exact[:2], labels, bias=exact[2], reduction="sum", **options)
    expected.backward()

    def share(tensor):
        return tensor.chunk(2)[dist.get_rank()]

    hidden, weight, bias = (each.clone().requires_grad_() for each in (whole[0], *map(share, whole[1:])))
    options |= {"group": dist.group.WORLD, "classes": CLASSES, "predict": "all", "backend": backend}
    loss, predictions = head_loss(hidden, weight, labels, bias=bias, reduction="sum", **options)
    loss.backward()
    d_hidden = hidden.grad.float()
    dist.all_reduce(d_hidden)
    assert_same_results(
        {"loss": loss.detach(), "hidden": d_hidden, "weight": weight.grad, "bias": bias.grad},
        {
            "loss": expected.detach(),
            "hidden": exact[0].grad,
            "weight": share(exact[1].grad),
            "bias": share(exact[2].grad),
        },
        tolerance,
    )
    assert torch.equal(predictions, torch.nn.functional.linear(*exact).to(logits_dtype(hidden, weight)).argmax(-1))


def per_token(folder, name, tokens=150, backend="torch", frozen=(), **options):
    """`head_log_probs` or `head_divergence`, with every result that has a gradient in the objective."""
    torch.manual_seed(0)
    whole = {"hidden": torch.randn(tokens, 24), "weight": torch.randn(CLASSES, 24) / 2, "bias": torch.randn(CLASSES)}
    counted, split = torch.arange(tokens) % 4 != 1, ("weight", "bias", "teacher_weight")
    if name == "log_probs":
        ours, reference = head_log_probs, hp_eager.linear_log_probs
        options["labels"] = torch.randint(CLASSES, (tokens,)).masked_fill(~counted, -100)
    else:
        ours, reference = head_divergence, hp_eager.linear_divergence
        whole |= {"teacher_hidden": torch.randn(tokens, 8), "teacher_weight": torch.randn(CLASSES, 8)}
        options["mask"] = counted

    def share(key, tensor):
        return tensor.chunk(2)[dist.get_rank()] if key in split else tensor

    def run(function, operands):
        leaves = {key: tensor.clone().requires_grad_(key not in frozen) for key, tensor in operands.items()}
        results = outputs_of(function(**leaves, **options))
        sum((result * torch.linspace(-1, 2, tokens)).sum() for result in results if result.requires_grad).backward()
        gradients = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
        return {f"result {index}": result.detach().double() for index, result in enumerate(results)} | gradients

    expected = run(reference, {key: tensor.double() for key, tensor in whole.items()})
    ours = functools.partial(ours, group=dist.group.WORLD, classes=CLASSES, backend=backend)
    found = run(ours, {key: share(key, tensor) for key, tensor in whole.items()})
    dist.all_reduce(found["hidden"])
    assert_same_results(found, {key: share(key, tensor) for key, tensor in expected.items()}, 1e-5)


def shared_head(folder, layout, on_load=False):
    """The stock model, and a fused one whose head is laid out across the ranks."""
    stock, mesh = tiny_model(vocab_size=CLASSES), init_device_mesh("cpu", (2,))
    stock.save_pretrained(folder / "model")
    dist.barrier()
    options = {"distributed_config": DistributedConfig(tp_size=2)} if layout == "transformers" else {}
    load = functools.partial(AutoModelForCausalLM.from_pretrained, folder / "model", **options)
    if on_load:
        with hp_modules.fuse_on_load():
            model = load().train()
    else:
        hp_modules.fuse(model := load().train(), quiet=True)
    dist.barrier()
    if layout.startswith("fsdp"):
        for unit in (*model.model.layers, *([model.lm_head] if layout == "fsdp head" else []), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=layout != "fsdp kept")
    elif layout != "transformers":
        gathers = layout == "gathered"
        style = ColwiseParallel(output_layouts=Replicate() if gathers else Shard(-1), use_local_output=gathers)
        parallelize_module(model.lm_head, mesh, style)
    return stock, model


def results(model, loss):
    model.zero_grad()
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return {"loss": loss.detach()} | {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()
    }


def split_model(folder, layout):
    stock, model = shared_head(folder, layout)
    labels = torch.where(INPUTS["labels"] % 2 == 1, stock(**INPUTS).logits.argmax(-1).roll(1, 1), INPUTS["labels"])
    inputs = INPUTS | {"labels": labels}
    with RecordShapes() as seen:
        output = model(**inputs, return_token_accuracy=True)
    assert not any(shape[-1:] == (CLASSES,) and shape.numel() >= 40 * CLASSES for shape in seen.seen)
    assert_same_results(results(model, output.loss), results(stock, stock(**inputs).loss))
    hp_modules.fuse(stock, quiet=True)
    assert 0 < output.token_accuracy == stock(**inputs, return_token_accuracy=True).token_accuracy
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs, skip_logits=True).loss, output.loss)


def log_probs(folder, layout):
    stock, model = shared_head(folder, layout)
    hp_modules.fuse(stock, quiet=True)
    ours, theirs = (each(**INPUTS, return_log_probs=True) for each in (model, stock))
    torch.testing.assert_close(ours.log_probs, theirs.log_probs)
    objectives = [(each.log_probs.exp() + each.entropy / 7).sum() + each.loss for each in (ours, theirs)]
    assert_same_results(results(model, objectives[0]), results(stock, objectives[1]))


def hooked_head(folder):
    stock, model = shared_head(folder, "gathered")
    for each in (stock, model):
        each.lm_head.register_forward_hook(lambda _, __, logits: -logits)
    assert_same_results(results(model, model(**INPUTS).loss), results(stock, stock(**INPUTS).loss))


def lazy_logits(folder, layout):
    stock, model = shared_head(folder, layout, on_load=True)
    for _ in range(2):
        output = model(**INPUTS)
        assert torch.equal(output.logits.argmax(-1), stock(**INPUTS).logits.argmax(-1))
        assert_same_results(results(model, output.loss), results(stock, stock(**INPUTS).loss))
    outputs = []
    assert "linear_cross_entropy_forward" in dict(kernel_calls(lambda: outputs.append(model(**INPUTS))))
    for _ in range(3):
        ours, theirs = outputs.pop() if outputs else model(**INPUTS), stock(**INPUTS)
        assert_same_results(results(model, ours.logits.square().mean()), results(stock, theirs.logits.square().mean()))
    assert type(ours.logits) is torch.Tensor


def one_rank_reads(folder, layout, length=40, in_trainer=False):
    """Rank 0 alone reads: first the likeliest tokens and then the logits, each after the weights have changed."""
    stock, model = shared_head(folder, layout, on_load=True)
    inputs = {name: value[:, :length] for name, value in INPUTS.items() if name != "use_cache"}
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, foreach=False) for each in (model, stock)]
    with mock.patch("hp_modules._layers.loss.call.is_in_trainers_step", return_value=in_trainer):
        for step in range(5):
            ours, theirs = model(**inputs), stock(**inputs)
            assert_same_results(results(model, ours.loss), results(stock, theirs.loss))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if dist.get_rank() == 0 and step == 0:
                assert torch.equal(ours.logits.argmax(-1), theirs.logits.argmax(-1))
            elif dist.get_rank() == 0 and step >= 2:
                assert_same_results({"logits": ours.logits.detach() + 0}, {"logits": theirs.logits.detach()})
            dist.barrier()


EVERY_RESULT = {"return_entropy": True, "metrics": ("log_sum_sq_probs", "mean_logits", "argmax", "is_top1")}
CHECKS = {
    "several chunks": operator,
    "few tokens": functools.partial(operator, tokens=5),
    "all ignored": functools.partial(operator, ignored=1),
    "confident": functools.partial(operator, spread=40),
    "capped": functools.partial(operator, spread=4, logit_scale=1.5, softcap=3.0),
    "bf16": functools.partial(operator, dtype=torch.bfloat16, tolerance=6e-3),
    "fp16": functools.partial(operator, dtype=torch.float16, tolerance=1e-3),
    "triton": functools.partial(operator, tokens=20, backend="triton", softcap=3.0),
    **{
        f"{name}: {case}": functools.partial(per_token, name=name, **options)
        for name, case, options in (
            ("log_probs", "plain", {}),
            ("log_probs", "every result", {"temperature": 0.7, "softcap": 3.0, **EVERY_RESULT}),
            ("log_probs", "few tokens", {"tokens": 5, "return_entropy": True}),
            ("log_probs", "triton", {"tokens": 20, "backend": "triton", "frozen": ("weight", "bias"), **EVERY_RESULT}),
            ("divergence", "forward", {"beta": 0.0, "return_entropy": True}),
            ("divergence", "reverse", {"beta": 1.0, "softcap": 3.0}),
            ("divergence", "mixed", {"beta": 0.3, "temperature": 2.0}),
            ("divergence", "triton", {"tokens": 20, "backend": "triton"}),
        )
    },
    **{
        f"split: {each}": functools.partial(split_model, layout=each)
        for each in ("gathered", "left split", "transformers")
    },
    **{
        f"log-probabilities: {each}": functools.partial(log_probs, layout=each)
        for each in ("gathered", "left split", "transformers", "fsdp root", "fsdp head")
    },
    "a hook on a split head": hooked_head,
    **{
        f"lazy logits: {each}": functools.partial(lazy_logits, layout=each)
        for each in ("gathered", "transformers", "fsdp root", "fsdp head")
    },
    **{
        f"one rank reads: {each}": functools.partial(one_rank_reads, layout=each)
        for each in ("gathered", "transformers", "fsdp root", "fsdp head")
    },
    "one rank reads: few tokens": functools.partial(one_rank_reads, layout="gathered", length=3),
    **{
        f"one rank reads in a trainer: {each}": functools.partial(one_rank_reads, layout=each, in_trainer=True)
        for each in ("fsdp root", "fsdp kept")
    },
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2))
    failures = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check(folder)
        except Exception:
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
