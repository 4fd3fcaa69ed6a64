"""Language models whose logits go from a linear head, perhaps scaled and soft-capped, to the loss and nowhere else."""

import ast
import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._recognition.memo import remembered
from hp_modules._recognition.probe import is_close, on_the_host
from hp_modules._recognition.source import Flow, Use, is_transformers_code, syntax_of
from hp_modules._recognition.structure import class_forward

_STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"
_TANH = ("torch.tanh", "F.tanh", "nn.functional.tanh", "torch.nn.functional.tanh")


class HeadForm(NamedTuple):
    path: tuple[str, ...]  # the head's name, after that of the language model that holds it if the model has one
    passed_through: tuple[tuple[str, type], ...]  # the children that must take deferred logits: a soft cap, that model


def may_be_language_model(module: Any) -> bool:
    forward = inspect.unwrap(class_forward(module))
    if not inspect.isfunction(forward) or "loss_function" not in names_in(forward.__code__):
        return False
    return "labels" in inspect.signature(forward).parameters and _head_of(module) is not None


def _head_of(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else getattr(model, "lm_head", None)


@remembered
def require_causal_loss(loss: Any) -> None:
    """The function must be Transformers' causal loss, and must still be a plain cross entropy."""
    if not is_transformers_code(loss) or f"{loss.__module__}.{loss.__qualname__}" != _STOCK_LOSS:
        raise LeftAlone("it has a loss function of its own")
    with on_the_host():
        logits, labels = 30 * torch.randn(1, 5, 7, dtype=torch.float32), torch.tensor([[1, 2, -100, 6, 0]])
        chosen = logits.log_softmax(-1)[0, [0, 2, 3], [2, 6, 0]]
        if not is_close(loss(logits, labels, 7)[None], -chosen.mean()[None]):
            raise LeftAlone("something else has patched Transformers' cross entropy")


def recognise_head(model: nn.Module) -> HeadForm:
    """Find the child whose result the forward only scales, caps, gives to `loss_function`, and returns."""
    tree, head = _Simplify().visit(ast.parse(ast.unparse(syntax_of(type(model).forward))).body[0]), _head_of(model)
    caps = {name: child for name, child in model.named_children() if _only_scales_and_caps(child)}
    for name, child in model.named_children():
        if child is head:
            sources, form = {f"self.{name}"}, HeadForm((name,), ())
        elif (
            may_be_language_model(child)
            and _head_of(child) is head
            and not (inner := recognise_head(child)).passed_through
        ):
            sources, form = _logits_from(tree, name), HeadForm((name, *inner.path), ((name, type(child)),))
        else:
            continue
        flow = Flow(
            tree,
            is_source=lambda node: isinstance(node, ast.Attribute | ast.Subscript) and ast.unparse(node) in sources,  # noqa: B023
            passes=lambda node: _is_scale_or_cap(node) or _callee(node).removeprefix("self.") in caps,
        )
        losses = [use for use in flow.uses if use.callee == "self.loss_function" and use.argument in (0, "logits")]
        if len(losses) == 1 and all(use in losses or _is_returned(use) for use in flow.uses):
            return form._replace(passed_through=(*form.passed_through, *((n, type(cap)) for n, cap in caps.items())))
    raise LeftAlone("its forward does more with the logits than scale them, cap them and take the loss")


def _logits_from(tree: ast.FunctionDef, child: str) -> set[str]:
    """The expressions by which the forward takes the logits out of its language model's output."""
    assignments = [
        node for node in ast.walk(tree) if isinstance(node, ast.Assign) and _callee(node.value) == f"self.{child}"
    ]
    return {f"{ast.unparse(node.targets[0])}{part}" for node in assignments for part in ("[0]", ".logits")}


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _is_scale_or_cap(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp | ast.AugAssign):
        return isinstance(node.op, ast.Mult | ast.Div)
    method = node.func if isinstance(node, ast.Call) else node
    return _callee(node) in _TANH or (
        isinstance(method, ast.Attribute) and method.attr in ("float", "to", "contiguous", "tanh")
    )


def _only_scales_and_caps(module: nn.Module) -> bool:
    with suppress(LeftAlone):
        if not module._modules and not module._parameters:
            tree = syntax_of(class_forward(module))
            names = [argument.arg for argument in tree.args.args[1:]]
            flow = Flow(tree, *names, passes=lambda node: _is_scale_or_cap(node) or isinstance(node, ast.Return))
            return len(names) == 1 and not flow.uses
    return False


def _is_returned(use: Use) -> bool:
    return use.argument == "logits" and "Output" in use.callee


class _Simplify(ast.NodeTransformer):
    """Drops the code that a fused call never runs, and what reads no more of the logits than their shape or type."""

    def visit_If(self, node: ast.If) -> Any:
        return ast.Pass() if ast.unparse(node.test) == "not return_dict" else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_metadata = node.attr in ("shape", "device", "dtype", "out_features")
        return ast.Constant(None) if is_metadata else self.generic_visit(node)
