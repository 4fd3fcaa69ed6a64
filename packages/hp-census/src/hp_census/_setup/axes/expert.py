"""Expert parallelism: a rank holds some of the experts, and tokens travel to them and back by all-to-all.

Transformers and HyperParallel both dispatch like this, but they read the number of arriving rows from the router's
choices. A trace does not know those, so here the number follows from --ep-imbalance.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout, must_divide
from hp_census._setup.axes.axis import Axis, Ranks, divisors
from hp_census._setup.collectives import Group, all_gather, all_to_all, own_rows
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.lora import split_expert_adapters
from hp_census._setup.structure import Outline, config_numbers, count_experts, expert_modules


class Routing(NamedTuple):
    """A token picks `top_k` experts, from at most `top_groups` of the `groups` of consecutive experts."""

    top_k: int
    groups: int = 1
    top_groups: int = 1

    def nodes_reached(self, nodes: int) -> float:
        """How many nodes hold some of a token's experts, on average if each route is drawn at random."""
        reachable = max(nodes * self.top_groups / self.groups, min(nodes, self.top_groups))
        return reachable * (1 - (1 - 1 / reachable) ** self.top_k)


def routing_of(model: nn.Module) -> Routing | None:
    top_k, groups, top_groups = (
        max(config_numbers(model, key), default=0) for key in ("num_experts_per_tok", "n_group", "topk_group")
    )
    if top_k <= 0:
        return None
    return Routing(top_k, groups, top_groups) if 0 < top_groups < groups else Routing(top_k)


class ExpertParallel(Axis):
    name, searched = "ep", ("expert_fsdp",)

    def check(self, model: Any, job: Job) -> None:
        if not count_experts(model):
            raise LayoutError(f"--ep {job.ep} needs stacked experts to divide, and {type(model).__name__} has none")
        for _, module in expert_modules(model):
            kind = type(module)
            if len(inspect.signature(kind.forward).parameters) != 4:
                raise LayoutError(f"--ep is not priced for {kind.__name__}, which is not given the router's choices")
            must_divide("--ep", job.ep, "the model's number of experts", module.num_experts)

    def prepare(self, model: Any, job: Job, outcome: PlanResult) -> None:
        """Keep this rank's experts, and route their calls through the dispatch."""
        for _, module in list(expert_modules(model)):
            total = module.num_experts
            module.num_experts = local = total // job.ep
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dim() > 1 and len(weight) == total:
                    own = torch.empty(local, *weight.shape[1:], dtype=weight.dtype, device="meta")
                    setattr(module, name, nn.Parameter(own, weight.requires_grad))
            _internals.wrap_call(module, functools.partial(_dispatch, job, local))
        split_expert_adapters(model)

    def groups(self, layout: Layout) -> dict[str, Ranks]:
        return {"ep": Ranks(layout.ep, 1)}

    def degrees(self, job: Job, outline: Outline) -> list[int]:
        return divisors(math.gcd(job.ranks // job.pp, outline.experts)) if outline.experts else []


def _dispatch(
    layout: Layout, local_experts: int, experts: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """The arguments are the `[T, H]` tokens, and each token's `[T, K]` experts and routing weights."""
    tokens, choices, weights = *args, *kwargs.values()
    token_count, expert_group, tp_group = len(tokens), Group("ep", layout.ep), Group("tp", layout.tp)
    shares_tokens = layout.tp > 1 and not layout.sequence_parallel
    if shares_tokens:  # The ranks of a TP group hold the same tokens, and each sends only its share of them.
        tokens, choices, weights = (own_rows(tensor, tp_group) for tensor in (tokens, choices, weights))
    routes, top_k = choices.numel(), choices.shape[-1]
    # At worst, every token of the group picks as many of this rank's experts as it can.
    most = layout.ep * len(tokens) * min(top_k, local_experts)
    arriving = min(math.ceil(routes * (layout.ep_imbalance or 1)), most)

    by_expert = choices.flatten().argsort()
    outgoing = tokens[by_expert // top_k]
    counts = all_to_all(torch.zeros(layout.ep * local_experts, dtype=torch.long), expert_group)
    counts.cpu()  # A host sync, for the sizes of the exchange.
    rows = all_to_all(outgoing, expert_group, arriving)
    del outgoing
    # Each arriving row goes to one expert, with weight 1. The sender applies the routing weights.
    results = experts(rows, choices.new_empty(arriving, 1), rows.new_ones(arriving, 1))
    returned = all_to_all(results, expert_group, routes)
    by_token = torch.empty_like(returned).index_put_((by_expert,), returned)
    mixed: Tensor = (by_token.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if shares_tokens:
        mixed = all_gather(mixed, tp_group, sums_gradients=False)[:token_count]
    return mixed.to(tokens.dtype)
