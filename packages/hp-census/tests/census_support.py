"""Real runs to hold the census against, and small models to run."""

import gc
import itertools
import weakref

import torch
import transformers
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hp_census import census

_SMALL = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SMALL_MODELS = {
    "llama": {**_SMALL, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 160},
    "qwen3_moe": {**_SMALL, **_EXPERTS, "num_key_value_heads": 2, "num_experts": 4},
    "qwen3_next": {
        **_SMALL,
        **_EXPERTS,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "deepseek_v4": {
        **_SMALL,
        **_EXPERTS,
        "head_dim": 32,
        "q_lora_rank": 32,
        "o_lora_rank": 16,
        "o_groups": 2,
        "n_routed_experts": 4,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 8,
        "sliding_window": 32,
        "hc_sinkhorn_iters": 3,
    },
}


def small_census(model_type, changes=None, **options):
    options = {"device": "cpu", "plan": "none", "dtype": "float32", "remedy": False, **options}
    if not any(options.get(name) for name in ("zero", "deepspeed", "accelerate")):
        options.setdefault("precision", "pure")  # As the real runs below are.
    return census(model_type, set={**SMALL_MODELS.get(model_type, {}), **(changes or {})}, **options)


def real_model(model_type, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(model_type, **{**SMALL_MODELS.get(model_type, {}), **changes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def language_loss(model, seq_len, batch_size=1):
    """A function that runs the forward, and the tensors that it reads."""
    inputs = [torch.randint(5, model.config.get_text_config().vocab_size, (batch_size, seq_len))]
    return lambda: model(input_ids=inputs[0], labels=inputs[0], use_cache=False).loss, inputs


def local(tensor):
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def storage_bytes(tensors):
    storages = {id(storage): storage for storage in (local(tensor).untyped_storage() for tensor in tensors)}
    return sum(storage.nbytes() for storage in storages.values())


def real_saved_bytes(model, compute_loss):
    """The distinct storages that autograd saved and still holds after the forward, less the model's own."""
    aliases = []

    def pack(tensor):
        alias = tensor.detach()
        aliases.append(weakref.ref(alias))
        return alias

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
        loss = compute_loss()
    own = [*model.parameters(), *model.buffers()]
    held = [*(alias() for alias in aliases if alias() is not None), *group_offsets(loss)]
    return storage_bytes([*own, *held]) - storage_bytes(own)


def group_offsets(loss):
    """What Transformers' stand-in for a grouped product, on older torch, keeps on its nodes and passes to no hook."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (following for following, _ in node.next_functions)
    return [node.offs for node in nodes if hasattr(node, "offs")]


def allocations(run):
    """What torch's allocator gave out (positive) and took back (negative) during `run()`, in order."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def real_held_bytes(model, compute_loss, inputs):
    """`real_saved_bytes` for a graph with checkpoints, which hold tensors that pass no hook.

    It counts every storage that an operator of the forward made and that outlives it, the inputs' copies among them.
    """
    made, originals = weakref.WeakSet(), list(inputs)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.update(tensor.untyped_storage() for tensor in tree_leaves(result) if torch.is_tensor(tensor))
            return result

    with Watch():
        inputs[:] = [tensor.clone() for tensor in originals]
        loss = compute_loss()
    inputs[:] = originals
    gc.collect(1)
    own = {tensor.untyped_storage() for tensor in (loss, *model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for storage in made if storage not in own)


def real_peak_bytes(model, compute_loss, inputs, optimizers=None, micro_batches=1):
    """The allocator's peak in the second step of a training loop."""
    if optimizers is None:
        optimizers = [torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])]

    def step():
        for _ in range(micro_batches):
            compute_loss().backward()
        for optimizer in optimizers:
            optimizer.step()
        for owner in (model, *optimizers):
            owner.zero_grad()

    step()
    state = [value for optimizer in optimizers for entry in optimizer.state.values() for value in entry.values()]
    updated = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    resident = storage_bytes(
        [*model.parameters(), *updated, *model.buffers(), *inputs, *filter(torch.is_tensor, state)]
    )
    return resident + max(itertools.accumulate(allocations(step)))


class MainCopies(list):
    """fp32 copies of half-precision weights. Each gradient moves to its copy as soon as it is complete."""

    def __init__(self, weights):
        super().__init__(torch.nn.Parameter(weight.detach().float()) for weight in weights)
        for weight, main in zip(weights, self, strict=True):
            weight.register_post_accumulate_grad_hook(lambda weight, main=main: self.move(weight, main))

    @staticmethod
    def move(weight, main):
        main.grad = weight.grad.float() if main.grad is None else main.grad.add_(weight.grad)
        weight.grad = None
