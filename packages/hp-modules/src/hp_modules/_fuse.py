"""`fuse` and `apply_plan`."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from hp_modules._core.errors import LeftAlone, NothingToReplace
from hp_modules._core.factory import Factory, builtins, is_builtin
from hp_modules._core.forwards import holds_fused_forward
from hp_modules._core.fusion import apply_in_place, find_fusion, fusion_of, has_lost_forward, install
from hp_modules._core.swap import all_or_nothing, replaced_by, structure, swap_in
from hp_modules._core.zero3 import with_torch_linear
from hp_modules._plans.load import Plan
from hp_modules._plans.matching import match_rules
from hp_modules._recognition.attention import may_be_decoder, overrides_decoder
from hp_modules._recognition.structure import qualified_name
from hp_modules._report import Report
from hp_ops.backends import check_backend_name

# A user would expect classes with such names to be fused, so the report says when they were not.
_LOOKS_FUSABLE = re.compile(
    r"Norm(?!ed)|MLP|Attention|Experts|DeltaNet|ForCausalLM|ForConditionalGeneration|LMHeadModel"
)


def fuse(model: nn.Module, backend: str = "auto", *, quiet: bool = False) -> Report:
    """Replace, in place, every module that a factory knows. Returns the report, and prints it unless `quiet`."""
    _check_arguments(model, backend)
    entries = sorted(builtins().values(), key=lambda entry: entry.last_resort)
    report = Report()
    with all_or_nothing(model), with_torch_linear():
        for name, module in _children_first(model):
            if _repair(name, module, report):
                continue
            factory, fusion = (
                next((entry.factory for entry in entries if entry.claims(module)), None),
                find_fusion(module),
            )
            earlier = replaced_by(module) or (fusion.factory if fusion else None)
            if earlier is not None and (factory is None or earlier != factory.__name__):
                _record(report, name, earlier, changed=False)
            elif factory is not None:
                _replace(model, name, module, factory, {}, backend, report)
            elif overrides_decoder(module):
                report.skipped[name] = "it overrides its decoder's forward, so packed samples may mix as in stock"
            elif _was_expected(module):
                report.skipped[name] = f"no factory knows {type(module).__name__}"
    return _finish(report, quiet)


def apply_plan(model: nn.Module, plan: Plan, *, backend: str = "auto", quiet: bool = False) -> Report:
    """Make, in place, all the replacements of a plan from `load_plan`, or on an error none of them.

    `backend` serves the entries that name none. Returns the report, and prints it unless `quiet`.
    """
    _check_arguments(model, backend)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from load_plan, but it is a {type(plan).__name__}")
    rules = match_rules(model, plan)
    report = Report(notes=list(plan.notes))
    with all_or_nothing(model), with_torch_linear():
        for name, module in _children_first(model):
            if module in rules and not _repair(name, module, report):
                _replace(model, name, module, rules[module].factory, rules[module].options, backend, report)
        _fuse_decoders_around_delta_nets(model, backend, report)
    return _finish(report, quiet)


def _check_arguments(model: nn.Module, backend: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_backend_name(backend)


def _was_expected(module: nn.Module) -> bool:
    """Whether a user would expect this module, which no factory claims, to be fused."""
    name = type(module).__name__
    if any(fusion.factory == "GroupedExperts" for fusion in map(find_fusion, module.children()) if fusion):
        return False  # A MoE block needs no change itself once its experts are fused.
    if re.search(r"Mo[eE](Block)?$", name):  # Older releases keep a list of MLPs.
        return not any(find_fusion(part) for child, part in module.named_modules() if "shared" not in child)
    has_stacked_weights = "Conv" not in name and any(weight.dim() == 3 for weight in module.parameters(recurse=False))
    return has_stacked_weights or _LOOKS_FUSABLE.search(name) is not None


def _children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module once, after everything inside it, so that a parent's factory sees its replaced children."""
    order: dict[nn.Module, str] = {}

    def visit(name: str, module: nn.Module) -> None:
        for child_name, child in module.named_children():
            if child not in order and not isinstance(child, ScriptModule):  # TorchScript runs no Python forward.
                visit(f"{name}.{child_name}" if name else child_name, child)
        order[module] = name

    visit("", model)
    return [(name, module) for module, name in order.items()]


def _repair(name: str, module: nn.Module, report: Report) -> bool:
    """Put back a fused forward that was removed. Returns True if another has taken its place, which is left alone."""
    fusion = find_fusion(module)
    if fusion is None or not fusion.has_forward:
        return False
    if has_lost_forward(module):
        install(module, fusion)
        report.replaced[name] = fusion.factory
    elif not holds_fused_forward(module):
        report.skipped[name] = "something else has replaced its forward since it was fused"
        return True
    return False


def _record(report: Report, name: str, factory: str, changed: bool) -> None:
    (report.replaced if changed or name in report.replaced else report.unchanged)[name] = factory


def _fuse_decoders_around_delta_nets(model: nn.Module, backend: str, report: Report) -> None:
    """A fused delta net takes packed samples that stock refuses, so the attention beside it must be told of them."""
    decoders = builtins()["GQAAttention"]
    for name, module in model.named_modules():
        if find_fusion(module) is None and may_be_decoder(module):
            fusions = [find_fusion(part) for part in module.modules()]
            if any(fusion is not None and "chunk_gated_delta_rule" in fusion.backends for fusion in fusions):
                outcome = Report()
                _replace(model, name, module, decoders.factory, {}, backend, outcome)
                what = "tells every layer" if outcome.replaced else "cannot tell its attention layers"
                report.notes.append(f"the decoder {name} {what} where packed samples begin".replace("  ", " "))


def _replace(
    model: nn.Module,
    name: str,
    module: nn.Module,
    factory: Factory,
    options: Mapping[str, Any],
    backend: str,
    report: Report,
) -> None:
    ours = is_builtin(factory)
    label = factory.__name__ if ours else qualified_name(factory)
    if replaced_by(module) == label:
        report.unchanged[name] = label
        return
    before = {} if ours else structure(module)
    try:
        new = factory(module=module, module_fqn=name, context={"backend": backend}, **options)
    except NothingToReplace:
        return
    except LeftAlone as refusal:
        earlier = find_fusion(module)
        if earlier is not None and earlier.factory == label:  # Something has wrapped it since it was fused.
            report.unchanged[name] = label
        else:
            report.skipped[name] = str(refusal.__cause__ or refusal)
        return
    if not ours:
        _check_structure(before, new, f"{label} cannot replace {name or 'the model'}")
        swap_in(model, module, new, label)
        report.replaced[name] = label
        return
    fusion, requested = fusion_of(new), options.get("backend") or backend
    changed = fusion != find_fusion(module)
    if changed:
        apply_in_place(module, new)
    _record(report, name, label, changed)
    lacking = [operator for operator, chosen in fusion.backends.items() if chosen == "auto" != requested]
    report.notes += [f"{operator} has no {requested} back end, and chooses as auto does" for operator in lacking]
    report.notes += fusion.notes


def _check_structure(before: Mapping[str, Tensor], new: object, refusal: str) -> None:
    if not isinstance(new, nn.Module):
        raise TypeError(f"{refusal}: it returned a {type(new).__name__}, not an nn.Module")
    after = structure(new)
    if before.keys() != after.keys():
        raise ValueError(f"{refusal}: the state_dict keys would differ in {sorted(before.keys() ^ after.keys())}")
    copied = [key for key, tensor in before.items() if after[key] is not tensor]
    if copied:
        raise ValueError(f"{refusal}: the replacement must hold the source's own tensors, but {copied} are new")


def _finish(report: Report, quiet: bool) -> Report:
    report.notes = list(dict.fromkeys(report.notes))
    if not quiet:
        print(report)
    return report
