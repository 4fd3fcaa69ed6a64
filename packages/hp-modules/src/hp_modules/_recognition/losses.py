"""Language models whose logits go from a linear head, perhaps scaled and soft-capped, to the loss and nowhere else."""

import ast
import copy
import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from hp_modules._core.dependencies import depend_on, depend_on_code
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._recognition.logits import DOES_MORE, STEP_METHODS, Sites, find_sites
from hp_modules._recognition.probe import is_close, on_the_host
from hp_modules._recognition.source import Flow, is_written_in, syntax_of, undecorated
from hp_modules._recognition.structure import class_forward

_LOSSES, _FUNCTIONAL = "transformers.loss.loss_utils", "torch.nn.functional"
_TANH = ("torch.tanh", "F.tanh", "nn.functional.tanh", "torch.nn.functional.tanh")


class HeadForm(NamedTuple):
    child: str  # the name of the head, or of the language model that holds it
    inner: "HeadForm | None"  # that language model's own form
    caps: tuple[str, ...]  # the children that only scale and cap
    tree: ast.FunctionDef  # a private copy of the forward's
    sites: Sites


def may_be_language_model(module: Any) -> bool:
    forward = inspect.unwrap(class_forward(module))
    if not inspect.isfunction(forward) or "loss_function" not in names_in(forward.__code__):
        return False
    return "labels" in inspect.signature(forward).parameters and _head_of(module) is not None


def _head_of(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else getattr(model, "lm_head", None)


def require_causal_loss(loss: Any) -> None:
    """The function and each of its helpers must be as their packages define them, and give a plain cross entropy."""
    if not _is_defined_as(loss, _LOSSES, "ForCausalLMLoss"):
        raise LeftAlone("it has a loss function of its own")
    fixed = loss.__globals__.get("fixed_cross_entropy")
    for function in (loss, fixed):
        depend_on_code(function)
    depend_on(nn.functional, "cross_entropy", "pad")
    helpers = [
        (fixed, _LOSSES, "fixed_cross_entropy"),
        (nn.functional.cross_entropy, _FUNCTIONAL, "cross_entropy"),
        (nn.functional.pad, _FUNCTIONAL, "pad"),
    ]
    patched = loss.__globals__.get("nn") is not nn or not all(_is_defined_as(*helper) for helper in helpers)
    if patched or not _is_cross_entropy(loss):
        raise LeftAlone("something else has patched Transformers' cross entropy")


def _is_defined_as(function: Any, module: str, name: str) -> bool:
    """`functools.wraps` gives a patch the names of the original, but neither its globals nor its code."""
    if not inspect.isfunction(function) or function.__globals__.get("__name__") != module:
        return False
    return function.__code__.co_name == name and not hasattr(function, "__wrapped__")


def _is_cross_entropy(loss: Any) -> bool:
    with on_the_host():
        logits, labels = 30 * torch.randn(1, 5, 7, dtype=torch.float32), torch.tensor([[1, 2, -100, 6, 0]])
        chosen = logits.log_softmax(-1)[0, [0, 2, 3], [2, 6, 0]]
        found = torch.stack([loss(logits, labels, 7), loss(logits, labels, 7, num_items_in_batch=3)])
        return is_close(found, -chosen.mean().expand(2))


def recognise_head(model: nn.Module) -> HeadForm:
    """Find the child whose result the forward only scales, caps, gives to `loss_function`, and returns."""
    forward, head = type(model).forward, _head_of(model)
    tree = copy.deepcopy(syntax_of(forward))
    caps = tuple(name for name, child in model.named_children() if _only_scales_and_caps(child))
    for name in caps:
        depend_on_code(getattr(model, name))
    for name, child in model.named_children():
        if child is head:
            return HeadForm(name, None, caps, tree, find_sites(undecorated(forward), tree, name, caps, nested=False))
    for name, child in model.named_children():
        # The end of the inner forward runs between the head and the loss, and only Transformers' is known to be idle.
        is_stock = all(is_written_in(each, ["transformers"]) for each in (forward, class_forward(child)))
        if is_stock and may_be_language_model(child) and _head_of(child) is head:
            depend_on_code(child)
            inner = recognise_head(child)
            if inner.inner is None and not inner.caps:
                sites = find_sites(undecorated(forward), tree, name, caps, nested=True)
                return HeadForm(name, inner, caps, tree, sites)
    raise LeftAlone(DOES_MORE)


def _only_scales_and_caps(module: nn.Module) -> bool:
    with suppress(LeftAlone):
        if not module._modules and not module._parameters:
            forward = class_forward(module)
            tree = syntax_of(forward)
            names = [argument.arg for argument in tree.args.args[1:]]
            flow = Flow(tree, *names, passes=lambda node: _is_scale_or_cap(node) or isinstance(node, ast.Return))
            is_plain = forward is undecorated(forward) and all(map(_is_arithmetic, ast.walk(tree)))
            return len(names) == 1 and not flow.uses and is_plain
    return False


def _is_arithmetic(node: ast.AST) -> bool:
    """Whether the node neither changes a mode, nor writes in place, nor calls code that might."""
    if isinstance(node, ast.Call):
        return _is_scale_or_cap(node)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Load)
    return not isinstance(node, ast.With | ast.AugAssign)


def _is_scale_or_cap(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Mult | ast.Div)
    method = node.func if isinstance(node, ast.Call) else node
    is_tanh = isinstance(node, ast.Call) and ast.unparse(method) in _TANH
    return is_tanh or (isinstance(method, ast.Attribute) and method.attr in STEP_METHODS)
