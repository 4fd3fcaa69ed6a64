"""Our context parallelism in place of accelerate's, when a `Trainer` prepares a fused model with `cp_size` above 1.

accelerate already gives the ranks of a group the same batch, and FSDP already takes the mean of their gradients. Ours
leaves that batch whole, so to the trainer these ranks are what tensor-parallel ones are: they repeat one another.
A loop of the user's own keeps accelerate's, because we cannot know how it scales its loss.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from _hp_fuse import after_import
from hp_modules._core.function_copy import names_in, unwrap
from hp_modules._core.fusion import find_fusion
from hp_modules._parallel.api import context_parallel
from hp_modules._parallel.state import parallel_of

_MODULE = "accelerate.accelerator"
_MARK = "_hp_leaves_batches_whole"
Note = Callable[[str], None]
_notes: list[Note] = []  # The last one is that of the latest `fuse_on_load`.


def switch_context_parallel(note: Note) -> None:
    """Like the switches in trainers' heads, this one stays, and does nothing for a model that is not fused."""
    if not _notes:
        after_import(_MODULE, _install)
    _notes[:] = [note]


def _install() -> None:
    kind = sys.modules[_MODULE].Accelerator
    if (stock := getattr(kind, "_prepare_cp", None)) is None:
        return

    @functools.wraps(stock)
    def prepare(accelerator: Any, /, *objects: Any) -> Any:
        """A trainer may gather results as soon as it has a data loader, so whatever it prepares first decides."""
        if (trainer := _trainer_of(accelerator)) is not None:
            _take_over(trainer)
        return objects if _MARK in vars(accelerator) else stock(accelerator, *objects)

    kind._prepare_cp = prepare


def _trainer_of(accelerator: Any) -> Any:
    """The `Trainer` whose method is preparing something with this accelerator, or None."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner: Any = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, kind) and getattr(owner, "accelerator", None) is accelerator:
            return owner
    return None


def _take_over(trainer: Any) -> None:
    """Split the trainer's model, or else say why not and change nothing."""
    accelerator, model, note = trainer.accelerator, getattr(trainer, "model", None), _notes[-1]
    if not isinstance(model, nn.Module) or not any(map(find_fusion, model.modules())):
        return
    if _MARK in vars(accelerator) and parallel_of(model) is not None:
        _split_reference(trainer)
        return
    mesh = accelerator.torch_device_mesh
    try:
        if getattr(trainer, "is_distributed_loading_by_transformers", False):
            raise ValueError("Transformers has distributed the model, so accelerate does not average its gradients")
        _require_known_scaling(type(trainer))
        context_parallel(model, mesh["cp"])
    except ValueError as refusal:
        note(f"hp_modules.context_parallel does not serve cp_size: {refusal}")
        return
    _split_reference(trainer)
    if _MARK not in vars(accelerator):
        _leave_batches_whole(trainer)
        _count_each_batch_once(trainer, mesh["cp"].size())
        _gather_each_sample_once(trainer, mesh)
    note(f"cp_size is served by hp_modules.context_parallel, on {mesh['cp'].size()} ranks")


def _split_reference(trainer: Any) -> None:
    """TRL's reference then rounds as its policy does. Unsplit it is right too, with every rank doing all its work."""
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Module) and parallel_of(reference) is None:
        with contextlib.suppress(ValueError):
            context_parallel(reference, trainer.accelerator.torch_device_mesh["cp"])


def _require_known_scaling(kind: type) -> None:
    """A loss that is multiplied by the number of all ranks, not of those with different batches, would be too large."""
    for owner in kind.__mro__:
        for method, needed in (("compute_loss", "num_processes"), ("_get_num_items_in_batch", "gather")):
            code = getattr(unwrap(vars(owner).get(method)), "__code__", None)
            names = frozenset() if code is None else names_in(code)
            if names & {needed, "world_size"} and "get_tp_size" not in names:
                raise ValueError(f"{owner.__name__}.{method} does not allow for ranks that have the same batch")


def _leave_batches_whole(trainer: Any) -> None:
    trainer._prepare_context_parallel_inputs = lambda model, inputs: (contextlib.nullcontext, inputs)
    trainer.accelerator.maybe_context_parallel = lambda *args, **kwargs: contextlib.nullcontext()
    vars(trainer.accelerator)[_MARK] = True


def _count_each_batch_once(trainer: Any, ranks: int) -> None:
    tp_size, count_items, count_flos = trainer.get_tp_size, trainer._get_num_items_in_batch, trainer.floating_point_ops
    count_tokens = getattr(trainer, "_track_num_input_tokens", None)

    def items_in_batch(*args: Any, **kwargs: Any) -> Any:
        """`Trainer` divides this count by the ranks that share a batch, even where it has not summed over them."""
        count = count_items(*args, **kwargs)
        return count if count is None or trainer.args.average_tokens_across_devices else count * ranks

    def track_tokens(*args: Any, **kwargs: Any) -> None:
        assert count_tokens is not None
        before = trainer.state.num_input_tokens_seen
        count_tokens(*args, **kwargs)
        trainer.state.num_input_tokens_seen = before + (trainer.state.num_input_tokens_seen - before) // ranks

    trainer.get_tp_size, trainer.get_cp_size = lambda: tp_size() * ranks, lambda: 1
    trainer._get_num_items_in_batch = items_in_batch
    trainer.floating_point_ops = lambda inputs: count_flos(inputs) / ranks
    if count_tokens is not None:
        trainer._track_num_input_tokens = track_tokens


def _gather_each_sample_once(trainer: Any, mesh: Any) -> None:
    """Metrics and predictions come from the first rank of each group. accelerate then drops a last batch's filler."""
    recursively_apply = sys.modules["accelerate.utils"].recursively_apply
    accelerator, axis = trainer.accelerator, mesh.mesh_dim_names.index("cp")

    def of_first_ranks(gathered: Tensor) -> Tensor:
        by_rank = gathered.reshape(*mesh.shape, len(gathered) // mesh.size(), *gathered.shape[1:])
        return by_rank.select(axis, 0).flatten(0, mesh.ndim - 1)

    def gather(data: Any) -> Any:
        return recursively_apply(of_first_ranks, accelerator.gather(data))

    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object and mesh["cp"].get_local_rank() > 0:
            input_data = []  # The ranks' lists of objects are joined.
        view = SimpleNamespace(gather=gather, gradient_state=accelerator.gradient_state)
        return type(accelerator).gather_for_metrics(view, input_data, use_gather_object=use_gather_object)

    accelerator.gather_for_metrics = gather_for_metrics
    trainer.gather_function = functools.partial(
        gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
