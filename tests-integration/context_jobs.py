"""What the ranks run in the tests of context parallelism: ways to prepare a model, and jobs that return findings."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import pickle
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from context_ranks import Case, stock_model
from modules_support import RecordShapes, assert_same_results, greedy_tokens, saved_bytes, training_step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.neftune import neftune_post_forward_hook

import hp_eager
import hp_modules
from hp_ops import parallel


def _decoder(model):
    return getattr(model.model, "language_model", model.model)


def recomputed(model, group):
    model.activation_checkpointing_enable()


def reentrant(model, group):
    model.activation_checkpointing_enable({"use_reentrant": True})


def attention_recomputed(model, group):
    model.config.use_cache = False
    for layer in _decoder(model).layers:
        layer.self_attn = checkpoint_wrapper(layer.self_attn)


def budgeted(model, group):
    """The budget is enough for attention's results, and not for a whole layer."""
    model.activation_checkpointing_enable()
    hp_modules.fuse(model, quiet=True, activation_budget=40_000)


def adapted(model, group):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def head_adapted(model, group):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["k_proj", "lm_head"], init_lora_weights=False))


def replicated(model, group):
    return None if group is None else DistributedDataParallel(model, process_group=group)


def sharded(model, group):
    """The decoder and the head are units of their own, so FSDP hooks the hidden states between them."""
    if group is not None:
        towers = model.model.visual.blocks if hasattr(model.model, "visual") else []
        for unit in (*towers, *_decoder(model).layers, model.model, model.lm_head, model):
            fully_shard(unit, mesh=DeviceMesh.from_group(group, "cpu"))


def expert_parallel(model, group):
    """FSDP, expert parallelism and checkpointing. Transformers shards while it loads, so the model is split last."""
    if group is None:
        return None
    model.save_pretrained("experts")
    dist.barrier()
    config = transformers.distributed.DistributedConfig(fsdp_size=group.size(), ep_size=2)
    model = type(model).from_pretrained("experts", distributed_config=config).train()
    hp_modules.fuse(model, quiet=True)
    hp_modules.context_parallel(model, DeviceMesh.from_group(group, "cpu"))
    model.activation_checkpointing_enable()
    return model


def blocks_compiled(model, group):
    for layer in _decoder(model).layers if group is not None else ():
        layer.compile(backend="aot_eager")


def evaluated(model, group):
    model.eval()


def noised(model, group):
    """Every rank draws the noise that one rank would."""
    embedding = model.get_input_embeddings()
    embedding.neftune_noise_alpha = 5.0
    embedding.register_forward_hook(neftune_post_forward_hook)
    model.register_forward_pre_hook(lambda *_: torch.manual_seed(3) and None)


def logged(model, group):
    """One rank alone reads the decoder's result, with no gradient."""

    @torch.no_grad()
    def log(module, args, output):
        if group is None or group.rank() == 0:
            output[0].norm()

    model.model.register_forward_hook(log)


def hooks_in_layers(group):
    """Transformers' own hooks pass in silence, a user's is named, and an activated LoRA's is refused."""
    case = Case("qwen3")
    model, inputs = case.model(group), case.inputs(group.size())
    model.enable_input_require_grads()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "context parallelism")
        model(**inputs, output_hidden_states=True)
    with model.model.norm.register_forward_hook(lambda *_: None), pytest.warns(match=r"<lambda> on model\.norm"):
        model(**inputs)
    start = inputs["input_ids"][0, 3:5].tolist()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], alora_invocation_tokens=start)
    model = peft.get_peft_model(model, dataclasses.replace(config, alora_invocation_tokens=None))
    model.add_adapter("activated", config)
    model(**inputs)
    model.set_adapter("activated")  # No module changes, so no trial follows.
    with pytest.raises(ValueError, match=r"q_proj .* activated LoRA"):
        model(**inputs)


def exchanges(group):
    """Each exchange against the slice of a whole tensor that it should give, with the gradient of the ranks' sum."""
    rank, ranks = group.rank(), group.size()
    torch.manual_seed(0)
    whole = torch.randn(2, 3 * ranks, 2 * ranks, dtype=torch.float64, requires_grad=True)
    padded = torch.nn.functional.pad(whole, (0, 0, 8, 0))
    pairs = [
        (lambda x: parallel.all_gather(x, -2, group), lambda rank: whole),
        (lambda x: parallel.all_reduce(x, group), lambda rank: sum(whole.chunk(ranks, 1))),
        (lambda x: parallel.all_to_all(x, 2, 1, group), lambda rank: whole.chunk(ranks, 2)[rank]),
    ]
    for count in (0, 2, 3, 8):
        split = functools.partial(parallel.halo, dim=1, count=count, group=group)
        pairs.append((split, lambda rank, count=count: padded.narrow(1, 8 + 3 * rank - count, count)))
    for split, expected in pairs:
        own = whole.detach().chunk(ranks, 1)[rank].requires_grad_()
        weights = [torch.randn_like(expected(each)) for each in range(ranks)]
        total = sum((expected(each) * weights[each]).sum() for each in range(ranks))
        result = split(own)
        torch.testing.assert_close(result, expected(rank))
        gradient = torch.autograd.grad(total, whole, retain_graph=True)[0].chunk(ranks, 1)[rank]
        torch.testing.assert_close(torch.autograd.grad(result, own, weights[rank])[0], gradient)


def attention(group):
    """Each scheme against the reference, on even and odd stretches, with windows within a stretch and beyond."""
    rank, ranks = group.rank(), group.size()
    torch.manual_seed(0)
    options = itertools.product(("ulysses", "gather"), (4, 5), (None, 1, 4, 7), ("holes", "packed", "ends", "empty"))
    for scheme, length, window, kind in options:
        total, is_packed = ranks * length, kind == "packed"
        whole = [torch.randn(1, heads, 2 * total, 6).double() for heads in (3 * ranks, 3, 3)]
        whole = [each.requires_grad_() for each in (*whole, torch.randn(3 * ranks).double())]
        boundaries = [0, length, total - 1, total, total + length - 1, total + length + 1, 2 * total]
        real, weights = torch.rand(2 * total) > 0.2, torch.randn_like(whole[0])
        unmasked = {"ends": [(0, 2), (length + 1, total - 1)], "empty": [(0, 0), (0, total)]}.get(kind)
        if unmasked is not None:
            real = torch.tensor([first <= place < end for first, end in unmasked for place in range(total)])
        cu_seqlens = torch.tensor(boundaries if is_packed else [0, total, 2 * total])
        expected = hp_eager.attention(
            *whole[:3], causal=True, window=window, sinks=whole[3], mask=real[None, None, None], cu_seqlens=cu_seqlens
        )
        gradients = torch.autograd.grad(expected, whole, weights)

        def own(joined):
            return joined.detach()[0].unflatten(1, (2, ranks, -1))[:, :, rank].transpose(0, 1)

        operands = [own(each).requires_grad_() for each in whole[:3]]
        result = parallel.attention(
            *operands, group, scheme=scheme, window=window, sinks=whole[3], mask=real.view(2, 1, 1, -1),
            boundaries=boundaries if is_packed else None, unmasked=unmasked,
        )  # fmt: skip
        *found, of_sinks = torch.autograd.grad(result, (*operands, whole[3]), own(weights))
        torch.testing.assert_close([result, *found], [own(each) for each in (expected, *gradients[:3])])
        torch.testing.assert_close(parallel.all_reduce(of_sinks, group), gradients[3])


def saved_share(scheme, group):
    """What a rank saves for backward, as a share of what one rank does."""
    case = Case("qwen3", length=96, settings={"num_attention_heads": 12, "num_key_value_heads": 4}, scheme=scheme)
    inputs = case.inputs(group.size())
    shares = [saved_bytes(case.model(each), inputs) for each in (group, None)]
    return shares[0] / shares[1]


def widest_states(group):
    """The most tokens of a row that any tensor of the hidden size or of the vocabulary's has had during a step."""
    case = Case("qwen3", length=44, settings={"hidden_size": 40})
    model, inputs = case.model(group), case.inputs(group.size())
    with RecordShapes() as shapes:
        model(**inputs).loss.backward()
    return max(shape[1] for shape in shapes.seen if len(shape) == 3 and shape[0] == 3 and shape[2] in (40, 96))


class _Reads(TorchDispatchMode):
    """Notes the operators that take a value to the host, and the collectives."""

    def __init__(self):
        super().__init__()
        self.reads, self.collectives = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.index.Tensor:  # Only a mask makes the shape of its result depend on values.
            is_read = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_read = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if is_read:
            self.reads.append(str(func))
        if "c10d" in func.namespace:
            self.collectives.append(str(func))
        return func(*args, **(kwargs or {}))


def reads_and_collectives(case, group):
    """The reads of values from the first layer to the end of backward, and all collectives in that time."""
    model, mode = case.model(group), _Reads()
    _decoder(model).layers[0].register_forward_pre_hook(lambda *_: mode.reads.clear())
    with mode:
        model(**case.inputs(group.size())).loss.backward()
    return mode.reads, mode.collectives


def outputs_are_whole(group):
    """Whatever a caller can get of a split model is what it would get on one rank."""
    case = Case("qwen3_moe", "padded", length=13)
    split, whole, inputs = case.model(group), case.model(), case.inputs(group.size())
    del inputs["labels"]
    inputs["use_cache"] = False

    def outputs(model):
        output = model.eval()(**inputs, output_hidden_states=True, output_router_logits=True)
        tensors = (output.logits, output.aux_loss, *output.hidden_states, *output.router_logits)
        direct = model.model(**inputs, return_dict=False)[0], model(**inputs, logits_to_keep=2).logits
        return dict(enumerate(each.detach() for each in (*tensors, *direct)))

    assert_same_results(outputs(split), outputs(whole))
    assert greedy_tokens(split, use_cache=False) == greedy_tokens(whole)
    if group.rank() == 0:  # With a cache, no other rank takes part.
        assert greedy_tokens(split) == greedy_tokens(whole)
        split.config.use_cache = True
        assert split(inputs["input_ids"]).past_key_values.get_seq_length() == 13


def copies_and_unfusing(group):
    """The number of collectives in a step of the model, of its copy, of its pickle, and after `unfuse` and `fuse`."""
    case = Case("qwen3")
    model, counts = case.model(group), []

    def count(each):
        with _Reads() as mode:
            each(**case.inputs(group.size()))
        counts.append(len(mode.collectives))

    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        count(each)
    hp_modules.unfuse(model)
    assert not [name for each in model.modules() for name in vars(each) if name.startswith("_hp")]
    hp_modules.fuse(model, quiet=True)
    count(model)
    return counts


def lazy_logits(group):
    """Under `fuse_on_load` one rank reads the logits. Returns the losses of the steps before and after."""
    inputs = Case("qwen3").inputs(group.size())
    expected = stock_model("qwen3")(**inputs)
    with hp_modules.fuse_on_load():
        model = stock_model("qwen3")
        hp_modules.context_parallel(model, group)
    for _ in range(3):
        output = model(**inputs)
        if group.rank() == 0:
            torch.testing.assert_close(output.logits + 0, expected.logits, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(output.loss, expected.loss)
        output.loss.backward()


def refused_calls(group):
    """Each of these raises on every rank, and leaves the model usable."""
    case = Case("qwen3_vl")
    model, inputs, is_last = case.model(group), case.inputs(group.size()), group.rank() == group.size() - 1
    differences = {
        "input_ids": torch.cat((inputs["input_ids"][:2].flip(1), inputs["input_ids"][2:])),
        "labels": inputs["labels"].roll(1, 1),
        "pixel_values": inputs["pixel_values"] + 1,
    }
    for name, other in differences.items():
        with pytest.raises(ValueError, match=rf"ranks 0 and {group.size() - 1} differ in {name}:"):
            model(**inputs | ({name: other} if is_last else {}))
    options = {"output_hidden_states": True, "skip_logits": False, "return_token_accuracy": True, "logits_to_keep": 1}
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"differ in {name}"):
            model(**inputs | ({name: value} if is_last else {}))
    with pytest.raises(ValueError, match="differ in the other arguments:"):
        model(**inputs, output_attentions=is_last)
    with pytest.raises(ValueError, match="differ in the training mode"):
        model.train(not is_last)(**inputs)
    hook = model.lm_head.register_forward_hook(lambda *_: None) if is_last else contextlib.nullcontext()
    with hook, pytest.raises(ValueError, match="differ in whether the head runs on a stretch:"):
        model.train()(**inputs)
    with torch.no_grad():  # None says nothing, and a trainer may count for itself.
        model(**inputs | ({"output_hidden_states": None} if is_last else {}), num_items_in_batch=9 + is_last)
    tokens = inputs["input_ids"][:2]
    with pytest.raises(ValueError, match="differ in input_ids:"):
        _decoder(model)(tokens[:, : 10 + is_last])
    for arguments, reason in [
        ({"attention_mask": torch.ones(2, 1, 24, 24, dtype=torch.bool)}, "attention_mask must be None or the padding"),
        ({"position_ids": 2 * torch.arange(24)[None]}, "position_ids jump"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(ValueError, match=reason):
            _decoder(model)(tokens, **arguments)
    layer = _decoder(model).layers[1]
    layer.self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn .* dropout"):
        model(**inputs)
    layer.self_attn.attention_dropout = 0.0
    layer.mlp, stock = torch.nn.Sequential(layer.mlp, torch.nn.Softmax(1)), layer.mlp
    with pytest.raises(ValueError, match=r"model\.language_model\.layers\.1\.mlp\.1 \(Softmax\)"):
        model(**inputs)
    layer.mlp = stock
    model(**inputs).loss.backward()


def beside_data_parallelism(group):
    """Four ranks as two groups of two, each with its own batch, under one FSDP mesh. False on fewer ranks."""
    if group.size() != 4:
        return False
    mesh, cases = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp")), [Case("qwen3"), Case("qwen3", "packed")]
    model, whole = cases[0].model(), cases[0].model()
    sharded(model, group)
    hp_modules.context_parallel(model, mesh["cp"])
    model(**cases[mesh["dp"].get_local_rank()].inputs(2)).loss.backward()
    for case in cases:
        (whole(**case.inputs(2)).loss / 2).backward()
    gradients = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    assert_same_results(gradients, {name: weight.grad for name, weight in whole.named_parameters()})
    return True


def beside_tensor_parallelism(group):
    """Four ranks as two groups of two, with attention and the head split across the groups. False on fewer ranks."""
    if group.size() != 4:
        return False
    mesh, case = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp")), Case("llama", "packed")
    model, whole = case.model(mesh["cp"]), case.model()
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"model.layers.*.self_attn.o_proj": RowwiseParallel()}
    parallelize_module(model, mesh["tp"], plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    means, expected = {}, training_step(whole, case.inputs(2))
    for name, value in training_step(model, case.inputs(2)).items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        means[name] = parallel.all_reduce(value, mesh["cp"].get_group()) / 2
    assert_same_results(means, expected)
    return True


def unusual_steps(group):
    """A second backward, a batch with no label, a single token, and embeddings in place of tokens."""
    case = Case("qwen3", "packed", scheme="gather")
    split, whole, inputs = case.model(group), case.model(), case.inputs(group.size())
    weight, loss = split.model.layers[0].self_attn.k_proj.weight, split(**inputs).loss
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    results = training_step(split, inputs | {"labels": torch.full_like(inputs["labels"], -100)})
    assert results.pop("loss").isnan()
    assert not any(gradient.any() for gradient in results.values())
    token = torch.tensor([[5]])
    torch.testing.assert_close(split(token).logits, whole(token).logits)
    given = {"inputs_embeds": whole.model.embed_tokens(inputs["input_ids"]), "labels": inputs["labels"]}
    torch.testing.assert_close(split(**given, return_dict=False)[0], whole(**given).loss)
