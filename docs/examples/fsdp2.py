"""Fine-tune a fused model under FSDP2, on CPUs, GPUs or NPUs: `torchrun --nproc-per-node 2 fsdp2.py`.

The flags of the layout mean what they do to `hp-census`, and `hp-census --trainer torchrun --write` chooses them.
"""

import argparse
import collections
import math
import os
from fnmatch import fnmatchcase
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer

import hp_modules


def count(text):
    number = int(text[:-1]) * 1024 if text.lower().endswith("k") else int(text)
    if number < 1:
        raise ValueError
    return number


def layer_numbers(text):
    """`8` is the first eight layers. `0,2,8-11` and `5,` list them."""
    if text.isdigit():
        return range(int(text))
    spans = [span.split("-") for span in text.split(",") if span]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


# torch finds torch_npu by itself where that is installed.
device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="a UTF-8 text file; by default, part of Python's language reference")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--backend", default="auto")
parser.add_argument("--output", type=Path, help="a folder for the trained model")
parser.add_argument("--save", type=Path, help="a new folder for a distributed checkpoint of the last step")
parser.add_argument("--resume", type=Path, help="such a folder, from which to go on until --steps")
add = parser.add_argument_group("as in hp-census").add_argument
add("--plan", choices=("fused", "none"), default="fused")
add("--seq-len", type=count, default=128)
add("--batch-size", type=count, default=1)
add("--global-batch", type=count)
add("--dtype", choices=("bfloat16", "float32"), default="float32" if device == "cpu" else "bfloat16")
add("--precision", choices=("mixed", "pure"), default="mixed")
add("--world-size", type=count)
add("--fsdp", type=count, help="by default all ranks, but 1 with --world-size, as in the census")
add("--ep", type=count, default=1)
add("--expert-fsdp", type=count)
add("--no-ep-by-node", action="store_true", help="the dispatch is a plain all-to-all in any case")
add("--cp", type=count, default=1)
add("--cp-scheme", choices=("ulysses", "gather"), default="ulysses")
add("--tp", "--pp", choices=("1",), help="these belong to other trainers")
add("--reshard-after-forward", action=argparse.BooleanOptionalAction, default=True)
add("--reshard-after-backward", action=argparse.BooleanOptionalAction, default=True)
add("--grad-sync", choices=("every", "last"), default="every")
add("--recompute", choices=("none", "selective", "alternate", "full"))
add("--recompute-layers", type=layer_numbers)
add("--activation-budget")
add("--optimizer-kernel", choices=("auto", "fused", "foreach", "loop"), default="auto")
args = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start this script with torchrun")

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
fsdp = args.fsdp or (1 if args.world_size else ranks)
expert_fsdp = fsdp if args.ep == 1 else args.expert_fsdp or math.lcm(fsdp, args.ep) // args.ep
is_sharded = fsdp > 1 or expert_fsdp > 1
if args.world_size not in (None, ranks) or ranks % math.lcm(fsdp, args.cp, args.ep * expert_fsdp):
    parser.error(f"--world-size must be the {ranks} ranks, and --fsdp, --cp and --ep x --expert-fsdp must divide them")
rows = ranks // args.cp * args.batch_size
micro_batches, left_over = divmod(args.global_batch or rows, rows)
if left_over:
    parser.error(f"--global-batch must be a multiple of {rows}, the rows that the ranks run at once")
if args.plan == "none" and (args.cp > 1 or args.activation_budget):
    parser.error("--cp and --activation-budget need the fused model")
if args.save and (args.save / ".metadata").exists():
    parser.error(f"{args.save} holds a checkpoint already")

if device != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["compound"]
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.seq_len:
    parser.error(f"the text has {len(tokens)} tokens, fewer than --seq-len")
samples = tokens.unfold(0, args.seq_len, args.seq_len)

dtype = getattr(torch, args.dtype)
stored = torch.float32 if args.precision == "mixed" else dtype
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=stored).train()
if args.plan == "fused":
    hp_modules.fuse(model, backend=args.backend, quiet=rank != 0, activation_budget=args.activation_budget)
layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def selective_contexts():
    """Both modes keep attention. `selective` keeps linear layers, `alternate` exchanges and every other product."""
    products = collections.Counter()

    def keeps(context, operator, *operands, **options):
        name = operator.overloadpacket.__name__
        if args.recompute == "selective":
            return "attention" in name or name in ("mm", "addmm")
        if name in ("mm", "addmm", "bmm", "_grouped_mm"):
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return "attention" in name or name in ("all_to_all_single", "reduce_scatter_tensor", "all_reduce")

    return create_selective_checkpoint_contexts(keeps)


if max(args.recompute_layers or [-1]) >= len(layers):
    parser.error(f"--recompute-layers: the model's last layer is {len(layers) - 1}")
has_budget = args.activation_budget not in (None, "0")
if args.recompute != "none" and (args.recompute or args.recompute_layers or has_budget):
    options = {"context_fn": selective_contexts} if args.recompute in ("selective", "alternate") else {}
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False, **options})
    for number, layer in enumerate(layers):
        layer.gradient_checkpointing = args.recompute_layers is None or number in args.recompute_layers


def mesh_of(**sizes):
    """The ranks that these axes leave over are replicas."""
    shape = (ranks // math.prod(sizes.values()), *sizes.values())
    return init_device_mesh(device, shape, mesh_dim_names=("replicas", *sizes))


if args.cp > 1:
    hp_modules.context_parallel(model, mesh_of(cp=args.cp)["cp"], scheme=args.cp_scheme)

dense, experts = mesh_of(shards=fsdp), []
if args.ep > 1:
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
    plan = {name: style for name in names for rule, style in model.ep_plan.items() if fnmatchcase(name, rule)}
    experts = [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]
    if not experts:
        parser.error(f"--ep: Transformers has no plan that dispatches tokens to the experts of {type(model).__name__}")
    sparse = mesh_of(shards=expert_fsdp, ep=args.ep, tp=1)
    apply_expert_parallelism(model, sparse["ep"], sparse["tp"], plan, "all_to_all")
expert_weights = {name for name, _ in model.named_parameters() if args.ep > 1 and name in plan}

if is_sharded:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=stored)
    for unit in (*experts, *layers, model):
        mesh = sparse if unit in experts else dense
        mesh = mesh["replicas", "shards"] if mesh["replicas"].size() > 1 else mesh["shards"]
        reshards = args.reshard_after_forward and unit is not model
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
else:
    model.to(device)

weights = dict(model.named_parameters())
# One call of a fused or foreach kernel cannot mix two meshes.
groups = [[weights[name] for name in weights if (name in expert_weights) == each] for each in (False, True)]
kernel = {"auto": {}, "fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}
optimizer = torch.optim.AdamW([{"params": each} for each in groups if each], args.lr, **kernel[args.optimizer_kernel])
steps_done = torch.tensor(0)


def checkpoint():
    """It goes by the weights' names, so another layout can load it."""
    moments = {name: optimizer.state[weight] for name, weight in weights.items() if weight in optimizer.state}
    return {"model": model.state_dict(), "optimizer": moments, "steps": steps_done}


if args.resume:
    saved = dcp.FileSystemReader(args.resume).read_metadata().state_dict_metadata
    for name, weight in weights.items():
        if f"optimizer.{name}.step" in saved:  # A weight that gets no gradient has no state.
            optimizer.state[weight] = {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight]["step"] = torch.zeros((), device=device if optimizer.defaults["fused"] else "cpu")
    dcp.load(checkpoint(), checkpoint_id=args.resume)

for step in range(steps_done, args.steps):
    mean = torch.zeros((), device=device)
    for number in range(micro_batches):
        if is_sharded:
            is_last = number == micro_batches - 1
            model.set_requires_gradient_sync(is_last or args.grad_sync == "every")
            model.set_reshard_after_backward(is_last or args.reshard_after_backward)
        # The ranks of a context-parallel group take the same rows.
        first = (step * micro_batches + number) * rows + rank // args.cp * args.batch_size
        batch = samples[torch.arange(first, first + args.batch_size) % len(samples)].to(device)
        with torch.autocast(device, dtype, enabled=dtype != stored and not is_sharded):
            loss = model(batch, labels=batch, use_cache=False).loss / micro_batches
        loss.backward()
        mean += loss.detach() / ranks
    for name, weight in weights.items():
        if weight.grad is not None and name in expert_weights:
            weight.grad /= args.ep  # It is the sum over the ranks that sent tokens.
        if weight.grad is not None and not is_sharded:
            replicas = (sparse if name in expert_weights else dense)["replicas"]
            weight.grad /= replicas.size()
            dist.all_reduce(
                weight.grad.to_local() if name in expert_weights else weight.grad, group=replicas.get_group()
            )
    optimizer.step()
    optimizer.zero_grad()
    steps_done += 1
    dist.all_reduce(mean)
    if rank == 0:
        print(f"step {step + 1}: loss {mean.item():.4f}")

if args.save:
    dcp.save(checkpoint(), checkpoint_id=args.save)
if args.output:
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if rank == 0:  # the only one to receive them
        model.save_pretrained(args.output, state_dict=whole)
        tokenizer.save_pretrained(args.output)
dist.destroy_process_group()
