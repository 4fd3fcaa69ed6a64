"""Applies torch's tensor parallelism by the model's own `tp_plan`, with sequence and loss parallelism."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from hp_census import _internals
from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout, must_divide
from hp_census._setup.axes.axis import Axis, Ranks, divisors
from hp_census._setup.axes.sequence import Block, SequenceColwise, as_computed
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.lora import linear_parts
from hp_census._setup.multi_token import language_models
from hp_census._setup.structure import Outline, config_numbers, count_experts, decoder_layers, token_mixers, unwrapped
from hp_census._tensors import local_part

_MOST_SEARCHED = 16
# torch's style for each name in a Transformers `tp_plan`. None leaves the module whole on every rank.
_STYLES = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
    "replicated_with_grad_allreduce": None,
    "mla_kv_a_proj": None,
}
# Transformers 4 has other names for two of them.
_OLD_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# Under sequence parallelism, a block's last layer leaves each rank with its own tokens, of `[B, S, H]` or `[T, H]`.
_SCATTERING = {
    "rowwise": RowwiseParallel(output_layouts=Shard(-2)),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(-2)),
}


class TensorParallel(Axis):
    name, searched, needs_mesh = "tp", ("sequence_parallel", "loss_parallel"), True

    def check(self, model: Any, job: Job) -> None:
        if not getattr(model, "tp_plan", None):
            raise LayoutError(f"--tp: {type(model).__name__} has no tensor-parallel plan in Transformers")
        if any(re.search("attn|attention", name) for name in model.tp_plan):
            for key in ("num_attention_heads", "num_key_value_heads"):
                for heads in config_numbers(model, key):
                    must_divide("--tp", job.tp, f"the model's {key}", heads)

    @contextlib.contextmanager
    def split(self, model: Any, job: Job, mesh: DeviceMesh, outcome: PlanResult) -> Iterator[None]:
        models = language_models(model)
        styles = {module: style for each in models for module, style in _styles_by_module(each).items()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = head is not None and head.weight is embedding.weight
        if tied:  # Both are split by vocabulary, and stay tied.
            styles |= {embedding: "embedding_rowwise", head: "colwise_gather_output"}
        elif job.megatron is not None:  # It splits every embedding.
            styles[embedding] = "embedding_rowwise"
        chosen = {module: _STYLES[style] for module, style in styles.items()}
        for each in models if job.sequence_parallel else ():
            chosen |= _split_sequence(each, styles, mesh, job.regather)
        if job.loss_parallel:
            chosen[head] = ColwiseParallel(use_local_output=False)
        for module, style in chosen.items():
            if adapted := linear_parts(module):  # Of the two factors, the one on the split side of the weight is split.
                base, first, second = adapted
                parts = [base, first if isinstance(style, RowwiseParallel) else second]
            else:
                parts = [module]
            for part in parts if style is not None else ():
                if not isinstance(style, SequenceColwise):
                    parallelize_module(part, mesh, style, src_data_rank=None)
                elif type(part) is nn.Linear:
                    style.split(part)
                else:
                    parallelize_module(part, mesh, _STYLES[styles[module]], src_data_rank=None)
                _own_shards(part)
        if tied:
            head.weight = embedding.weight
        if count_experts(model) and job.ep == 1:
            note = "the model's tensor-parallel plan leaves its experts whole on every rank; --ep splits them"
            outcome.notes.append(note)
        with loss_parallel() if job.loss_parallel else contextlib.nullcontext():
            yield

    def groups(self, layout: Layout) -> dict[str, Ranks]:
        return dict.fromkeys(("tp", "tp again"), Ranks(layout.tp, 1))  # The second gathers in the backward.

    def degrees(self, job: Job, outline: Outline) -> list[int]:
        widths = divisors(math.gcd(job.ranks // job.pp, *outline.heads)) if outline.has_tp_plan else []
        return [tp for tp in widths if tp <= _MOST_SEARCHED]

    def candidates(self, job: Job, degree: int, outline: Outline, free: Collection[str]) -> Iterator[Job]:
        """It is tried with sequence and loss parallelism, and with neither."""
        names = [name for name in self.searched if name in free]
        for is_on in (True, False) if degree > 1 and names else (False,):
            changes: dict[str, Any] = dict.fromkeys(names, is_on)
            yield dataclasses.replace(job, tp=degree, **changes)


def _styles_by_module(model: Any) -> dict[nn.Module, str]:
    plan, styles = model.tp_plan, {}
    for name, module in unwrapped(model).named_modules():
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style is not None:
            styles[module] = _OLD_NAMES.get(style, style)
            if styles[module] not in _STYLES:
                raise LayoutError(f"--tp: the style {style} of {name} has no counterpart in torch, and is not priced")
    return styles


def _own_shards(module: nn.Module) -> None:
    """Give each shard a storage of its own, as in a real job. Older torch makes it a view of the whole weight."""
    for parameter in module.parameters():
        shard = local_part(parameter)
        if isinstance(parameter, DTensor) and shard.untyped_storage().nbytes() > shard.numel() * shard.element_size():
            setattr(parameter, parameter.__tensor_flatten__()[0][0], shard.detach().clone())  # type: ignore[no-untyped-call]


def _split_sequence(
    model: nn.Module, styles: dict[nn.Module, str], mesh: DeviceMesh, regathers: bool
) -> dict[nn.Module, Any]:
    """Split the tokens from the first layer to the final norm, but for the blocks that need them all.

    Those are the token mixers, and the modules whose linear layers are split. Returns the styles that change.
    """

    def moved(tensor: Tensor, source: Any, target: Any) -> Tensor:
        return DTensor.from_local(tensor, mesh, [source]).redistribute(placements=[target]).to_local()

    gather = functools.partial(moved, source=Shard(1), target=Replicate())
    split = functools.partial(moved, source=Replicate(), target=Shard(1))
    layers, mixers = decoder_layers(model), {module for _, module in token_mixers(model)}
    changed: dict[nn.Module, Any] = {}
    waiting = [child for layer in layers for child in layer.module.children()]
    while waiting:
        block = waiting.pop()
        if block in mixers or any(child in styles for child in block.children()):
            last = {child: _SCATTERING[styles[child]] for child in block.children() if styles.get(child) in _SCATTERING}
            changed |= last
            columns = [each for each in block.modules() if styles.get(each, "").startswith("col")]
            shared = Block(mesh, regathers)
            changed |= {each: SequenceColwise(shared, styles[each] != "colwise") for each in columns}
            before = shared.gather if columns else gather
            _internals.wrap_call(block, functools.partial(_call_between, before, None if last else split))
            if columns:
                _internals.wrap_call(block, functools.partial(_call_between, as_computed, None))
        else:
            waiting += block.children()
    _internals.wrap_call(layers[0].module, functools.partial(_call_between, split, None))
    decoder = model.get_submodule(layers[0].name.rsplit(".", 2)[0])
    for after in (as_computed, gather):
        _internals.wrap_call(getattr(decoder, "norm", layers[-1].module), functools.partial(_call_between, None, after))
    return changed


def _call_between(before: Any, after: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with `before` applied to its hidden states, and `after` to those that it returns."""
    given = args[0] if args else kwargs.get("hidden_states")  # A block's linear layers may save this.
    if before is not None and args:
        args = (before(given), *args[1:])
    elif before is not None:
        kwargs["hidden_states"] = before(given)
    result = call(*args, **kwargs)
    if after is None:
        return result
    return (after(result[0]), *result[1:]) if isinstance(result, tuple) else after(result)
