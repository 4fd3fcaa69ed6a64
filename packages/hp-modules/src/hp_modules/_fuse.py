"""`fuse` and `apply_plan`."""

import functools
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from hp_modules._budget.budget import set_budget
from hp_modules._budget.limit import Limit, parse_limit
from hp_modules._core.backend_text import OTHERS, entries
from hp_modules._core.errors import LeftAlone, NothingToReplace
from hp_modules._core.factory import Factory, builtins, is_builtin
from hp_modules._core.first_step import watch_first_step
from hp_modules._core.forwards import holds_fused_forward
from hp_modules._core.fusion import (
    Fusion,
    apply_in_place,
    find_fusion,
    fusion_of,
    has_lost_forward,
    install,
    is_in_effect,
    require_not_skipped,
    set_partly,
)
from hp_modules._core.originals import Before
from hp_modules._core.skips import Skips, skip_names
from hp_modules._core.swap import all_or_nothing, replaced_by, structure, swap_in
from hp_modules._core.zero3 import with_torch_linear
from hp_modules._layers.delta_net.layer import DeltaNetSettings
from hp_modules._plans.load import Plan
from hp_modules._plans.matching import match_rules, modules_by_name
from hp_modules._recognition.attention import makes_masks_for_blocks, may_be_decoder, overrides_decoder
from hp_modules._recognition.structure import qualified_name
from hp_modules._report import Report, list_as_partly, list_as_skipped, strike
from hp_ops.backends import check_backend_text

# A user would expect classes with such names to be fused, so the report says when they were not.
_LOOKS_FUSABLE = re.compile(
    r"Norm(?!ed)|MLP|Attention|Experts|DeltaNet|ForCausalLM|ForConditionalGeneration|LMHeadModel"
    r"|FeedForward$|Indexer$|Mixer$|MambaLayer$|RecurrentBlock$|LSTMLayer$"
)


def fuse(
    model: nn.Module,
    backend: str = "auto",
    *,
    skip: str | Iterable[str] = (),
    quiet: bool = False,
    activation_budget: int | str | None = None,
) -> Report:
    """Replace, in place, every module that a factory knows. Returns the report, and prints it unless `quiet`.

    `backend` is a back end's name, or a text such as "triton,rms_norm=torch". `skip` holds the names of factories and
    the patterns of modules to leave alone. Where checkpointing is on, `activation_budget` is how much the peak may rise
    so that less is recomputed: bytes, a size such as "20GiB", or "auto" for what the device has to spare.
    """
    context, limit = _context(model, backend, skip), parse_limit(activation_budget)
    known = sorted(builtins().values(), key=lambda entry: entry.last_resort)
    report, unclaimed = Report(), {}
    with all_or_nothing(model), with_torch_linear():
        for name, module in children_first(model):
            if _repair(name, module, report):
                continue
            factory, fusion = (
                next((entry.factory for entry in known if entry.claims(module)), None),
                find_fusion(module),
            )
            earlier = replaced_by(module) or (fusion.factory if fusion else None)
            if earlier is not None and (factory is None or earlier != factory.__name__):
                _record_earlier(report, name, module, earlier)
            elif factory is not None:
                _replace(model, name, module, factory, {}, context, report)
            elif overrides_decoder(module):
                report.skipped[name] = "it overrides its decoder's forward, so packed samples may mix as in stock"
            elif makes_masks_for_blocks(module) and _holds_fused_delta_net(module):
                report.skipped[name] = "no factory knows this decoder, so packed samples may mix as in stock"
            elif _was_expected(module):
                unclaimed[name] = module
        for name, module in unclaimed.items():
            if find_fusion(module) is None:  # A parent's factory may have fused it since, as it does an indexer.
                report.skipped[name] = f"no factory knows {type(module).__name__}"
        if "skips" in context:
            _fuse_decoders_around_delta_nets(model, backend, report)
        _give_budget(model, limit, report)
    return _finish(model, context, report, quiet)


def apply_plan(
    model: nn.Module,
    plan: Plan,
    *,
    backend: str = "auto",
    skip: str | Iterable[str] = (),
    quiet: bool = False,
    activation_budget: int | str | None = None,
) -> Report:
    """Make, in place, all the replacements of a plan from `load_plan`, or on an error none of them.

    `backend` serves the entries that name none, and `skip` and `activation_budget` are those of `fuse`. Returns the
    report, and prints it unless `quiet`.
    """
    context, limit = _context(model, backend, skip), parse_limit(activation_budget)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from load_plan, but it is a {type(plan).__name__}")
    rules = match_rules(model, plan)
    report = Report(notes=list(plan.notes))
    with all_or_nothing(model), with_torch_linear():
        for name, module in children_first(model):
            if module in rules and not _repair(name, module, report):
                _replace(model, name, module, rules[module].factory, rules[module].options, context, report)
        _fuse_decoders_around_delta_nets(model, backend, report)
        _give_budget(model, limit, report)
    return _finish(model, context, report, quiet)


def _give_budget(model: nn.Module, limit: Limit | None, report: Report) -> None:
    if limit is None:
        return
    if not set_budget(model, limit):
        report.notes.append("the activation budget does nothing, because the model has no ModuleList of layers")
    elif limit:
        amount = "what the device has to spare" if limit == "auto" else f"up to {limit / 2**30:.3g} GiB"
        report.notes.append(f"where checkpointing is on, layers keep {amount} so that less is computed again")


def _context(model: nn.Module, backend: str, skip: str | Iterable[str]) -> dict[str, Any]:
    """Check the arguments, and return what each factory is told of them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_backend_text(backend)
    names = skip_names(skip)
    return {"backend": backend} | ({"skips": Skips(names, modules_by_name(model))} if names else {})


def _was_expected(module: nn.Module) -> bool:
    """Whether a user would expect this module, which no factory claims, to be fused."""
    name = type(module).__name__
    if any(fusion.factory == "GroupedExperts" for fusion in map(find_fusion, module.children()) if fusion):
        return False  # A MoE block needs no change itself once its experts are fused.
    if re.search(r"Mo[eE](Block)?$", name):  # Older releases keep a list of MLPs.
        return not any(find_fusion(part) for child, part in module.named_modules() if "shared" not in child)
    has_stacked_weights = "Conv" not in name and any(weight.dim() == 3 for weight in module.parameters(recurse=False))
    return has_stacked_weights or _LOOKS_FUSABLE.search(name) is not None


def children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module once, after everything inside it, so that a parent's factory sees its replaced children."""
    order: dict[nn.Module, str] = {}
    _visit("", model, order)
    return [(name, module) for module, name in order.items()]


def _visit(name: str, module: nn.Module, order: dict[nn.Module, str]) -> None:
    """As an inner function this would refer to itself, and keep the model alive until a garbage collection."""
    for child_name, child in module.named_children():
        if child not in order and not isinstance(child, ScriptModule):  # TorchScript runs no Python forward.
            _visit(f"{name}.{child_name}" if name else child_name, child, order)
    order[module] = name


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


def _record_earlier(report: Report, name: str, module: nn.Module, factory: str) -> None:
    """Record a module that was fused before, unless it has changed so that it runs its stock forward."""
    refusal = None if find_fusion(module) is None or is_in_effect(module) else fusion_of(module).refusal
    if refusal is None:
        _record(report, name, factory, changed=False)
    else:
        list_as_skipped(report, name, refusal.reason)


def _fuse_decoders_around_delta_nets(model: nn.Module, backend: str, report: Report) -> None:
    """A fused delta net takes packed samples that stock refuses, so the attention beside it must be told of them."""
    decoders = builtins()["GQAAttention"]
    for name, module in model.named_modules():
        if find_fusion(module) is None and makes_masks_for_blocks(module) and _holds_fused_delta_net(module):
            outcome = Report()
            if may_be_decoder(module):
                _replace(model, name, module, decoders.factory, {}, {"backend": backend}, outcome)
            if outcome.replaced and report.skipped.pop(name, None) is not None:
                report.replaced |= outcome.replaced
            what = "tells every layer" if outcome.replaced else "cannot tell its attention layers"
            report.notes.append(f"the decoder {name} {what} where packed samples begin".replace("  ", " "))


def _holds_fused_delta_net(module: nn.Module) -> bool:
    fusions = map(find_fusion, module.modules())
    return any(fusion is not None and isinstance(fusion.settings, DeltaNetSettings) for fusion in fusions)


def _replace(
    model: nn.Module,
    name: str,
    module: nn.Module,
    factory: Factory,
    options: Mapping[str, Any],
    context: Mapping[str, Any],
    report: Report,
) -> None:
    ours = is_builtin(factory)
    label = factory.__name__ if ours else qualified_name(factory)
    if replaced_by(module) == label:
        report.unchanged[name] = label
        return
    tensors, before = ({}, None) if ours else (structure(module), Before(module))
    try:
        if not ours:
            require_not_skipped(module, {**context, "factory": label})
        new = factory(module=module, module_fqn=name, context=dict(context), **options)
    except NothingToReplace:
        return
    except LeftAlone as refusal:
        earlier = find_fusion(module)
        if earlier is not None and earlier.factory == label:  # Something has wrapped it since it was fused.
            _record_earlier(report, name, module, label)
        else:
            report.skipped[name] = str(refusal.__cause__ or refusal)
        return
    if before is not None:
        _check_structure(tensors, new, f"{label} cannot replace {name or 'the model'}")
        swap_in(model, module, new, label, before)
        report.replaced[name] = label
        return
    fusion = fusion_of(new)
    changed = fusion != find_fusion(module)
    if changed:
        apply_in_place(module, new)
    # Fusions that are equal may still differ in this.
    set_partly(module, fusion.partly)
    for child_name, child in new.named_children():
        if (of_child := find_fusion(child)) is not None:
            set_partly(getattr(module, child_name), of_child.partly)
    _record(report, name, label, changed)
    report.notes += [*_lacking_backends(fusion), *fusion.notes]


def _lacking_backends(fusion: Fusion) -> list[str]:
    named = entries(fusion.request["backend"])
    requested = named.get(OTHERS, "auto")
    return [
        f"{operator} has no {requested} back end, and chooses as auto does"
        for operator, chosen in fusion.backends.items()
        if chosen == "auto" != requested and operator not in named and operator != "moe_experts"
    ]


def _check_structure(before: Mapping[str, Tensor], new: object, refusal: str) -> None:
    if not isinstance(new, nn.Module):
        raise TypeError(f"{refusal}: it returned a {type(new).__name__}, not an nn.Module")
    after = structure(new)
    if before.keys() != after.keys():
        raise ValueError(f"{refusal}: the state_dict keys would differ in {sorted(before.keys() ^ after.keys())}")
    copied = [key for key, tensor in before.items() if after[key] is not tensor]
    if copied:
        raise ValueError(f"{refusal}: the replacement must hold the source's own tensors, but {copied} are new")


def _finish(model: nn.Module, context: Mapping[str, Any], report: Report, quiet: bool) -> Report:
    if "skips" in context:
        report.notes += context["skips"].unused(builtins())
    watch_first_step(model, report)
    for name, module in model.named_modules():
        if fusion := find_fusion(module):
            if fusion.partly is not None and (name in report.replaced or name in report.unchanged):
                list_as_partly(report, name, fusion.partly)
            fusion.listeners += (functools.partial(_update, weakref.ref(report), name, weakref.ref(module)),)
    report.notes = list(dict.fromkeys(report.notes))
    if not quiet:
        print(report)
    return report


def _update(
    held: "weakref.ref[Report]", name: str, listed: "weakref.ref[nn.Module]", module: nn.Module, reason: str | None
) -> None:
    """Keep a report true when a change makes a module run its stock forward, or the fused one again."""
    report = held()
    if report is None or listed() is not module:  # Copies of the module have its listeners too.
        return
    if reason is not None:
        list_as_skipped(report, name, reason)
        return
    fusion = fusion_of(module)
    if fusion.partly is not None:
        list_as_partly(report, name, fusion.partly)
    elif strike(report, name):
        report.replaced[name] = fusion.factory
    report.notes = list(dict.fromkeys([*report.notes, *fusion.notes]))
