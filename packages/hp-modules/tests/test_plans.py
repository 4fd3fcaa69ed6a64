"""Reading plans in both of HyperParallel's forms, and applying them."""

import re
import sys
from pathlib import Path

import peft
import pytest
import torch
import yaml
from modules_support import assert_same_training, batch, kernel_calls, kernels_beside_attention, tiny_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hp_modules
from hp_modules._core.factory import builtins

FORM_1 = """\
training: {micro_batch_size: 2}
plan_overrides:
  - match: ["*_layernorm", model.norm]  # 归一化
    module_type: transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm
    exact_type: true
    replace_module: {_target_: hyper_parallel.components.modules.RMSNorm}
  - match: "*.self_attn"
    module_type: transformers.models.qwen3.modeling_qwen3.Qwen3Attention
    replace_module:
      _target_: >-
        hyper_parallel.models.qwen3.adapter.conversion.module_replacement.replace_qwen3_flash_attention
  - match: "*.mlp"
    when: ep
    local_compute_fn: {_target_: some.sharding.function}
"""
FORM_2 = """\
plan_overrides:
  - match: ["*_layernorm", model.norm]
    replace: {kind: module, implementation: hp_modules.RMSNorm}
  - match: "*.self_attn"
    replace:
      kind: module
      source_type: transformers.models.qwen3.modeling_qwen3.Qwen3Attention
      exact_type: true
      implementation:
        _target_: hyper_parallel.components.modules.GroupedQueryAttention
        ulysses_degree: 1
  - match: "*.mlp.forward"
    when: ep
    replace: {kind: method, implementation: some.sharding.function}
"""
REPLACED = {
    **{f"model.layers.{n}.{norm}_layernorm": "RMSNorm" for n in (0, 1) for norm in ("input", "post_attention")},
    **{f"model.layers.{n}.self_attn": "GQAAttention" for n in (0, 1)},
    "model.norm": "RMSNorm",
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **options):
        path = tmp_path / "train.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return hp_modules.load_plan(path, **options)

    return write_and_load


def entry(match="model.norm", target="hp_modules.RMSNorm", options=None, **keys):
    return {"match": match, "replace_module": {"_target_": target, **(options or {})}, **keys}


def plan_of(*entries):
    return hp_modules.load_plan({"plan_overrides": list(entries)})


@pytest.mark.parametrize("text", [FORM_1, FORM_2], ids=["replace_module", "replace"])
def test_both_forms(load, text, capsys):
    model, plan = tiny_model("qwen3"), load(text)
    report = hp_modules.apply_plan(model, plan)
    assert report.replaced == REPLACED
    assert "Note: plan_overrides[2] is not applied" in capsys.readouterr().out
    assert_same_training(tiny_model("qwen3"), model)
    assert set(kernels_beside_attention(model)) == {"rms_norm_forward", "rotary_mul_qk_forward"}
    again = hp_modules.apply_plan(model, plan, quiet=True)
    assert (again.replaced, again.unchanged) == ({}, REPLACED)


@pytest.mark.parametrize(
    "content",
    [
        FORM_2.encode("utf-8-sig"),
        FORM_2.encode("utf-16"),
        FORM_2.replace("\n", "\r\n"),
        FORM_2.replace("true", '"True"').replace("degree: 1", 'degree: "1"').replace("kind: module", "kind: Module"),
        "---\n" + FORM_2.replace("\n", "  \n") + "...\n",
        "base: &base {kind: module}\n" + FORM_2.replace("{kind: module,", "{<<: *base,"),
    ],
    ids=["bom", "utf-16", "crlf", "quotes and case", "markers", "merge"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(FORM_2)


@pytest.mark.parametrize("text", ["training: {}", "plan_overrides:", "plan_overrides: []"])
def test_a_file_with_no_entries_replaces_nothing(load, text):
    assert str(hp_modules.apply_plan(tiny_model(), load(text), quiet=True)).startswith("Replaced nothing.")


def _alias_bomb(template):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n}: &a{n} {template % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 30)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must be a mapping with the key plan_overrides, but it is missing or empty"),
        ("- match: x", "but it is a list"),
        ("Plan_Overrides: []", "spell it plan_overrides"),
        ("plan_overrides: {match: x}", "must be a list of entries"),
        ("plan_overrides:\n  - match: *.mlp", "line 2.*in quotes"),
        ("plan_overrides:\n\t- match: x", "line 2.*not tabs"),
        ("plan_overrides: []\nplan_overrides: []", "'plan_overrides' is given twice, the second time at line 2"),
        ("plan_overrides:\n  - match:\xa0x\n    when: ep".encode(), "line 3.*no-break space"),
        ("```yaml\nplan_overrides: []\n```", "line 1.*Markdown fence"),
        ("a: 1\n---\nb: 2", "single document"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("plan_overrides: [{match: 归一化}]".encode("gbk"), "UTF-8"),
        ("a: !!bool maybe", "does not match its !! tag"),
        ("#" * (8 << 20) + "\n", "larger than 8 MiB"),
        (_alias_bomb("[%s]"), "more than 200,000 values"),
        (_alias_bomb("{<<: [%s]}"), "more than 200,000 values"),
        ("a: &a [*a]", "inside the value that it names"),
        ("a: " + "[" * 100 + "]" * 100, "nested more than 64 deep"),
        ("a: " + "[" * 100_000, "nest"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_by_name(load, content, message):
    with pytest.raises(ValueError, match=rf"(?s)train\.yaml.*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("model.norm", "an entry must be a mapping, but it is a str"),
        ({"match": "x"}, "needs replace_module or replace"),
        (entry(match=[]), "match must be a pattern"),
        (entry(match=3), "match must be a pattern"),
        (entry(Module_Type="a.B"), "no key 'Module_Type'; did you mean module_type"),
        (entry(exact_type=True), "module_type must be a dotted name, but it is missing"),
        (entry(exact_type="perhaps", module_type="a.B"), "exact_type must be true or false"),
        (entry(when="ep"), "takes only `when: low_precision`"),
        (entry(replace={}), "an entry with replace takes no key 'replace_module'"),
        ({"match": "x", "replace": {"kind": "class"}}, "kind must be module or method"),
        ({"match": "x", "replace": {"kind": "module"}}, "implementation must be a dotted name"),
        ({"match": "x", "replace_module": {"target": "a.b"}}, r"replace_module\._target_ must be a dotted name"),
        (entry(target="RMSNorm"), "such as package.module.Name"),
        (entry(target="hp_modules.fuse"), "no factory of ours stands for hp_modules.fuse"),
        (entry(target="hyper_parallel.components.modules.Engram"), "no factory of ours stands for"),
        (entry(target="transformers.AutoConfig"), "is not marked with @hp_modules.module_replacement"),
        (entry(target="transformers.nothing.here"), "could not be imported"),
        (entry(options={"backnd": "torch"}), "RMSNorm takes no key 'backnd'; did you mean backend"),
        (entry(options={"backend": "fast"}), "unknown backend 'fast'"),
        (entry(target="hp_modules.GQAAttention", options={"ulysses_degree": "two"}), "must be a number"),
    ],
)
def test_a_bad_entry_is_refused_by_number(bad, message):
    with pytest.raises(ValueError, match=rf"plan_overrides\[1\]: .*{message}"):
        plan_of(entry(), bad)


def test_only_what_the_caller_allows_is_imported(load, tmp_path, monkeypatch):
    (tmp_path / "transformers_extras.py").write_text(
        "import hp_modules\n"
        "@hp_modules.module_replacement\n"
        "def keep(*, module, module_fqn='', context=None): return module\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = yaml.safe_dump({"plan_overrides": [entry(target="transformers_extras.keep")]})
    for allowed in ((), ["transformers_ext"], "t"):
        with pytest.raises(ValueError, match=r"allow_imports=\['transformers_extras'\]"):
            load(text, allow_imports=allowed)
    with pytest.raises(TypeError, match=r"not transformers_extras\.Norm"):
        hp_modules.apply_plan(tiny_model(), plan_of(entry(module_type="transformers_extras.Norm")))
    assert "transformers_extras" not in sys.modules
    plan = load(text, allow_imports=["transformers_extras"])
    del sys.modules["transformers_extras"]
    assert hp_modules.apply_plan(tiny_model(), plan, quiet=True).replaced == {"model.norm": "transformers_extras.keep"}


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (entry(match=["model.norm", "*.Mlp"]), ValueError, r"the pattern '\*\.Mlp' matches no module"),
        (entry(match="*.0.input_layernorm"), ValueError, "both match model.layers.0.input_layernorm"),
        (entry(module_type="torch.nn.LayerNorm"), TypeError, "model.norm is a .*LlamaRMSNorm, not torch.nn.LayerNorm"),
        (entry(module_type="torch.nn.Module", exact_type=True), TypeError, "not exactly torch.nn.Module"),
        (entry(match="lm_head"), TypeError, "RMSNorm cannot replace lm_head"),
        (entry("*.self_attn", "hp_modules.GQAAttention", options={"ulysses_degree": 2}), ValueError, "must be 1"),
        (entry("model", "hp_modules.GQAAttention", {"ulysses_degree": 2}), ValueError, "ulysses_degree must be 1"),
    ],
)
def test_a_plan_that_does_not_fit_changes_nothing(bad, error, message):
    model = tiny_model()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(error, match=message):
        hp_modules.apply_plan(model, plan_of(entry(match="*_layernorm"), bad))
    assert [vars(module) for module in model.modules()] == before


def test_a_known_class_that_computes_something_else_is_reported():
    report = hp_modules.apply_plan(tiny_model(hidden_act="relu"), plan_of(entry("*.mlp", "hp_modules.SwiGLUMLP")))
    assert (report.replaced, set(report.skipped.values())) == ({}, {"it uses torch's relu, which no fused form has"})


def test_an_entrys_backend_comes_before_the_callers():
    model = tiny_model()
    plan = plan_of(entry(options={"backend": "Torch"}, module_type="torch.nn.Module"), entry("*_layernorm"))
    hp_modules.apply_plan(model, plan, backend="eager", quiet=True)
    assert kernel_calls(model, **batch()) == [("rms_norm_forward", "torch")]


def test_patterns_see_through_wrappers():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    inner = tiny_model()
    model = peft.get_peft_model(inner, config)
    inner.model.layers[1] = checkpoint_wrapper(inner.model.layers[1])
    expected = model(**batch()).loss
    plan = plan_of(entry(["model.layers.?.input_layernorm", "model.norm"]), entry("", "hp_modules.CausalLMLoss"))
    report = hp_modules.apply_plan(torch.compile(model), plan, quiet=True)
    assert len(report.replaced) == 6  # PEFT keeps two copies of a saved module
    assert len(kernel_calls(model, **batch())) == 4
    torch.testing.assert_close(model(**batch()).loss, expected)


def test_apply_plan_wants_a_loaded_plan():
    with pytest.raises(TypeError, match="plan must come from load_plan, but it is a str"):
        hp_modules.apply_plan(tiny_model(), "train.yaml")


def test_the_manuals_plan_and_targets(load):
    manual = (Path(__file__).parents[3] / "docs" / "plans.md").read_text(encoding="utf-8")
    model = tiny_model("qwen3")
    report = hp_modules.apply_plan(model, load(re.search(r"(?s)```yaml\n(.*?)```", manual)[1]), quiet=True)
    assert report.replaced == REPLACED | {"model": "GQAAttention", "": "CausalLMLoss"}
    table = manual.partition("| HyperParallel | Ours |\n|---|---|\n")[2].partition("\n\n")[0]
    rows = [[re.findall(r"`([\w*]+)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines()]
    documented = {target: ours[0] for targets, ours in rows for target in targets}
    assert documented == {target: name for name, own in builtins().items() for target in own.targets if target != name}
    for target, name in documented.items():
        for package in ("hyper_parallel.any", "hyper_models.components"):
            plan = plan_of(entry(target=f"{package}.{target.replace('*', 'x')}"))
            assert plan.rules[0].factory is getattr(hp_modules, name)


def test_options_for_hyperparallels_own_kernels_are_dropped_only_from_its_targets():
    theirs = {"backend": "triton", "conv_backend": "triton", "ulysses_degree": None}
    (rule,) = plan_of(entry(target="hyper_parallel.components.modules.GatedDeltaNet", options=theirs)).rules
    assert (rule.factory, rule.options) == (hp_modules.GatedDeltaNet, {"backend": "triton"})
    assert plan_of(entry(target="hyper_parallel.modules.MHCPre", options={"backend": "cann"})).rules[0].options == {}
    with pytest.raises(ValueError, match="takes no key 'conv_backend'"):
        plan_of(entry(target="hp_modules.GatedDeltaNet", options=theirs))
    with pytest.raises(ValueError, match="takes no key 'ulysses_degree'"):
        plan_of(entry(target="hyper_parallel.modules.GatedDeltaNet", options={"ulysses_degree": 2}))
