"""What the ranks run in the tests of sparse attention under context parallelism."""

import functools

import peft
import pytest
import torch
from context_ranks import Case, stock_model
from modules_support import saved_bytes
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import hp_modules

FAMILIES = ("deepseek_v4", "deepseek_v32", "glm_moe_dsa")
# It has a layer of each kind, and so few entries to choose that the choice matters.
_V4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
    "index_topk": 2,
}


def sparse(family, batch="plain", prepare=None, length=43, arguments=(), **settings):
    settings = (_V4 if family == "deepseek_v4" else {}) | settings
    return Case(family, batch, length, settings, arguments=dict(arguments), prepare=functools.partial(_drawn, prepare))


def _drawn(prepare, model, group):
    """Transformers starts the routes by token and the biases by place in a group at zero, which would hide a shift."""
    generator = torch.Generator().manual_seed(3)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4, generator=generator).argsort()[:, :2])
        elif name.endswith("position_bias"):
            tensor.normal_(generator=generator)
    return None if prepare is None else prepare(model, group)


def scattered(family, seed, is_packed, length=61):
    """Padding anywhere, in runs that may cover a whole stretch. It has labels, so its own results count too."""
    generator = torch.Generator().manual_seed(seed)
    real = torch.rand(3, length, generator=generator) > torch.tensor([[0.5], [0.1], [0.0]])
    real[2, 5 + seed : 38 + seed] = False
    arguments = {"attention_mask": real.long()}
    if is_packed:
        starts = functional.pad(torch.rand(3, length - 1, generator=generator) < 0.06, (1, 0), value=True)
        arguments["cu_seq_lens_q"] = functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    return sparse(family, length=length, arguments=arguments)


def adapted(model, group):
    """An adapter on `kv_b_proj` keeps DeepSeek-V3.2 from absorbing it."""
    torch.manual_seed(1)
    targets = ["kv_b_proj", "kv_proj", "q_b_proj"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def parts_sharded(model, group):
    """Each compressor and indexer is a unit of FSDP, whose hooks must run."""
    for name, module in reversed(list(model.named_modules())) if group is not None else ():
        if name == "" or name.endswith(("compressor", "indexer")) or module in model.model.layers:
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))


def saved_share(family, group):
    """What a rank saves for backward, as a share of what one rank does."""
    case = sparse(family, length=192)
    own, whole = (saved_bytes(case.model(each), case.inputs(group.size())) for each in (group, None))
    return own / whole


def refusals(group):
    """What would meet only a fragment is refused by its layer's name: up front, or at the call if it comes later."""

    def hook(name):
        return lambda model: model.get_submodule(f"model.layers.1.self_attn.{name}").register_forward_hook(print)

    def dropout(model):
        model.model.layers[1].self_attn.attention_dropout = 0.1

    for family, change, reason in [
        ("deepseek_v4", hook("compressor"), "its compressor has a hook"),
        ("deepseek_v4", hook("compressor.indexer"), "its indexer has a hook"),
        ("deepseek_v4", hook("compressor.indexer.scorer"), "its indexer's scorer has a hook"),
        ("deepseek_v4", dropout, "its attention has dropout"),
        ("deepseek_v32", hook("indexer"), "its indexer has a hook"),
        ("deepseek_v32", dropout, "its attention has dropout"),
    ]:
        case, message = sparse(family), rf"model\.layers\.1\.self_attn \(\w+\): {reason}"
        early, late = case.model(), case.model(group)
        change(early), change(late)
        with pytest.raises(ValueError, match=message):
            hp_modules.context_parallel(early, group)
        with pytest.raises(ValueError, match=message):
            late(**case.inputs(group.size()))
    for family in ("qwen4_moe", "glm5_next"):
        model = stock_model(family)
        hp_modules.fuse(model, quiet=True)
        with pytest.raises(ValueError, match=r"layers\.1\.self_attn .*indexer picks single tokens"):
            hp_modules.context_parallel(model, group)
    model = stock_model("deepseek_v32")
    model.set_attn_implementation("eager")
    hp_modules.fuse(model, quiet=True)
    with pytest.raises(ValueError, match="attn_implementation='sdpa'"):
        hp_modules.context_parallel(model, group)


def widened(model, group):
    """For a batch on which a scalar's gradient nearly cancels, so that even one rank's is off by 1e-4 in fp32."""
    model.double()
