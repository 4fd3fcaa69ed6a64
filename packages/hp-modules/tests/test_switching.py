"""Back ends by operator, `skip`, and the back ends in the report."""

import copy
import pickle

import pytest
import torch
from modules_support import assert_same_training, batch, fused_copy, kernel_calls, tiny_model, training_step
from transformers import AutoModelForCausalLM

import hp_modules
from hp_ops.backends import record_backends

NORMS = {"plan_overrides": [{"match": ["*_layernorm", "model.norm"], "replace_module": "hp_modules.RMSNorm"}]}


def ran(model):
    with record_backends() as found:
        model(**batch())
    return {operator: sorted(names) for operator, names in found.items()}


@pytest.mark.parametrize(
    ("text", "on_eager"),
    [
        ("rms_norm=eager", {"rms_norm"}),
        ("rotary_mul_qk=eager, silu_mul=eager", {"rotary_mul_qk", "silu_mul"}),
        ("swiglu=eager", {"swiglu"}),
        (
            "moe_experts=eager",
            {"moe_token_permute", "grouped_matmul", "swiglu", "weighted_swiglu", "moe_token_unpermute"},
        ),
        ("eager,moe_experts=torch,attention=auto", {"rms_norm", "rotary_mul_qk", "silu_mul", "linear_cross_entropy"}),
    ],
)
def test_each_operator_gets_its_own_back_end_and_keeps_it_in_a_pickle(text, on_eager):
    stock = tiny_model("qwen3_moe")
    model = copy.deepcopy(stock)
    report = hp_modules.fuse(model, text, quiet=True)
    assert_same_training(stock, model)
    assert report.backends == {name: ["eager" if name in on_eager else "torch"] for name in report.backends}
    assert on_eager < report.backends.keys()
    assert not any("has no" in note for note in report.notes)
    assert ran(pickle.loads(pickle.dumps(model))) == report.backends


def test_a_packed_mlp_follows_the_operator_that_it_runs():
    from transformers.models.phi3.modeling_phi3 import Phi3Config, Phi3MLP

    mlp = Phi3MLP(Phi3Config(hidden_size=32, intermediate_size=16))
    report = hp_modules.fuse(mlp, "swiglu=eager", quiet=True)
    mlp(torch.randn(2, 32))
    assert report.backends == {"swiglu": ["eager"]}


def test_a_plans_entry_comes_before_the_text():
    model = tiny_model()
    own = {"match": "*.mlp", "replace_module": {"_target_": "hp_modules.SwiGLUMLP", "backend": "silu_mul=torch"}}
    plan = hp_modules.load_plan({"plan_overrides": [own, *NORMS["plan_overrides"]]})
    hp_modules.apply_plan(model, plan, backend="rms_norm=eager,silu_mul=eager", quiet=True)
    assert ran(model) == {"rms_norm": ["eager"], "silu_mul": ["torch"]}


@pytest.mark.parametrize("call", [hp_modules.fuse, lambda model, text: hp_modules.fuse_on_load(text)])
def test_a_bad_text_is_refused(call):
    with pytest.raises(ValueError, match="unknown operator 'rmsnorm'"):
        call(tiny_model(), "rmsnorm=torch")


def is_watched(model):
    return any(module._hp_fusion.first_step for module in model.modules() if hasattr(module, "_hp_fusion"))


def test_the_report_learns_the_back_ends_from_the_first_step_of_training():
    model = tiny_model()
    first, second = (hp_modules.fuse(model, "rms_norm=eager", quiet=True) for _ in range(2))
    training_step(copy.deepcopy(model))
    assert "Back ends" not in str(first)
    model.eval()(**batch())
    assert "linear_cross_entropy" not in first.backends
    training_step(model.train())
    assert str(first).splitlines()[-3:] == [
        "Back ends:",
        "  torch: attention, linear_cross_entropy, rotary_mul_qk, silu_mul",
        "  eager: rms_norm",
    ]
    assert second.backends == first.backends
    assert not is_watched(model)


def test_the_watch_ends_though_some_fused_modules_never_run():
    model = tiny_model()
    model.spare = copy.deepcopy(model.model.norm)
    plan = hp_modules.load_plan({"plan_overrides": [{**NORMS["plan_overrides"][0], "match": ["*norm", "spare"]}]})
    report = hp_modules.apply_plan(model, plan, quiet=True)
    for _ in range(2):
        training_step(model)
    assert report.backends == {"rms_norm": ["torch"]}
    assert not is_watched(model)


def test_the_watch_neither_breaks_a_graph_nor_compiles_it_again():
    mlp, x, graphs = tiny_model().model.layers[0].mlp, torch.randn(2, 32), []
    report = hp_modules.fuse(mlp, quiet=True)
    compiled = torch.compile(mlp, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for call in (compiled, mlp, compiled):
        call(x)
    assert (len(graphs), report.backends) == (1, {"silu_mul": ["torch"]})


@pytest.mark.parametrize("calls_decoder", [False, True])
def test_fuse_on_load_prints_the_back_ends_once_to_standard_error(calls_decoder, tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path)
    with hp_modules.fuse_on_load("rms_norm=eager"):
        models = [AutoModelForCausalLM.from_pretrained(tmp_path).train() for _ in range(2)]
    for count, model in zip((1, 0, 0), [*models, models[0]], strict=True):
        (model.model if calls_decoder else model)(batch()["input_ids"])
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("  eager: rms_norm\n")) == ("", count)


def fused_names(model):
    return {name for name, module in model.named_modules() if hasattr(module, "_hp_fusion")}


def test_a_skipped_factory_is_not_run_by_a_parent_either():
    model = tiny_model("qwen3")
    report = hp_modules.fuse(model, skip="RMSNorm", quiet=True)
    assert report.skipped["model.layers.0.self_attn.q_norm"] == "skip names RMSNorm"
    assert ran(model).keys() == {"attention", "rotary_mul_qk", "silu_mul", "linear_cross_entropy"}


def test_a_pattern_covers_all_that_is_inside_its_matches():
    model = tiny_model("qwen3")
    expected = {name for name in fused_names(fused_copy(model)) if ".0" not in name and "k_norm" not in name}
    hp_modules.fuse(model, skip=["model.layers.0", "*.k_norm"], quiet=True)
    assert fused_names(model) == expected


def test_a_skip_that_holds_nothing_back_is_reported():
    report = hp_modules.fuse(tiny_model(), skip=["rmsnorm", "lm_head", "GroupedExperts", "*.mlp"], quiet=True)
    assert [note for note in report.notes if note.startswith("skip")] == [
        "skip 'rmsnorm' matches nothing that would be fused; did you mean RMSNorm?",
        "skip 'lm_head' matches nothing that would be fused",
        "skip 'GroupedExperts' matches nothing that would be fused",
    ]


@pytest.mark.parametrize(("skip", "error"), [([" "], ValueError), ([hp_modules.RMSNorm], TypeError), (None, TypeError)])
def test_a_bad_skip_is_refused(skip, error):
    with pytest.raises(error, match="skip takes"):
        hp_modules.fuse_on_load(skip=skip)


def test_fuse_on_load_takes_a_plan_and_a_skip(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with hp_modules.fuse_on_load(plan=hp_modules.load_plan(NORMS), skip="model.layers"):
        assert fused_names(AutoModelForCausalLM.from_pretrained(tmp_path)) == {"model.norm"}


SKIPS = {
    "qwen3": ["GQAAttention", "*.0.self_attn", "CausalLMLoss"],
    "qwen3_next": ["GQAAttention", "GatedDeltaNet", "*.linear_attn", "*.self_attn", "*.linear_attn.norm", "*.0"],
    "deepseek_v4": ["SparseAttention", "HyperConnections", "RMSNorm", "*.indexer", "*.0.*.compressor", "*.attn_hc"],
    "deepseek_v32": ["SparseAttention", "GQAAttention", "*.0.*.indexer", "*.1.self_attn"],
}


@pytest.mark.parametrize(("family", "skip"), [(family, skip) for family, skips in SKIPS.items() for skip in skips])
def test_a_partly_fused_model_computes_nothing_new(family, skip):
    """Packed samples stay apart as in the whole fused model, or are treated as stock treats them, or are refused."""
    stock = tiny_model(family, **({"index_n_heads": 24} if family == "deepseek_v4" else {}))
    model = copy.deepcopy(stock)
    hp_modules.fuse(model, skip=skip, quiet=True)
    assert_same_training(stock, model)
    assert kernel_calls(model, **batch())

    def outcome(each, inputs):
        try:
            return each(**inputs).logits
        except (ValueError, NotImplementedError):
            return None

    tokens, whole = batch(rows=1)["input_ids"], fused_copy(stock)
    positions = {"position_ids": (torch.arange(12) % 7)[None]}
    boundaries = {"cu_seq_lens_q": torch.tensor([0, 7, 12], dtype=torch.int32)}
    for marks in (positions, positions | {"attention_mask": torch.ones(1, 12)}, boundaries):
        inputs = {"input_ids": tokens, "use_cache": False, **marks}
        actual, allowed = outcome(model, inputs), [outcome(each, inputs) for each in (whole, stock)]
        assert actual is None or any(each is not None and torch.allclose(actual, each, atol=1e-4) for each in allowed)
