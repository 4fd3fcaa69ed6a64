"""What to change in a job that does not fit, only just does, or recomputes with memory to spare."""

from collections.abc import Iterator

from hp_census._report.figures import Figures
from hp_census._report.wording import size

_MOST_LINES = 5


def advice(report: Figures) -> list[str]:
    """Each line names options that the job does not use yet, and that act on a large part of its peak."""
    if report.verdict not in ("does_not_fit", "tight"):
        return list(_for_spare_memory(report))
    parts = report.peak["bytes"]
    state = parts["parameters"] + parts["gradients"] + parts["optimizer_state"] + parts["gathered_parameters"]
    in_passes = report.peak["phase"] != "optimizer"
    groups = [
        (state, _for_state(report)),
        (
            parts["saved_activations"] + parts["temporaries"],
            _for_activations(report) if in_passes else _for_update(report),
        ),
    ]
    large = [lines for nbytes, lines in sorted(groups, key=lambda group: -group[0]) if nbytes > report.peak_bytes / 10]
    found = [*_for_pipeline(report), *(line for lines in large for line in lines)][:_MOST_LINES]
    if report.search is None:
        found.append("--search --world-size N finds the fastest layouts for N devices.")
    return found


def _for_spare_memory(report: Figures) -> Iterator[str]:
    settings = report.settings
    is_ours = settings["plan"] not in ("none", "vendor") and settings["trainer"] != "hyperparallel"
    is_open = settings.get("activation_budget") is None and not {"activations", "attention"} & set(settings["offload"])
    is_open &= settings.get("device_map", 1) == 1
    if report.verdict != "fits" or report.search is not None or report.fit is not None or not is_ours or not is_open:
        return
    spare = (report.headroom_bytes or 0) - report.reserve_bytes[1] - report.imbalance_bytes
    if settings["recompute"] != "none" and spare > report.peak_bytes / 20:
        yield "--activation-budget auto spends the memory that is left on recomputing less."


def _for_state(report: Figures) -> Iterator[str]:
    settings = report.settings
    state = report.parameter_bytes + report.gradient_bytes + report.optimizer_bytes
    is_plain = not (settings["dpo"] or settings.get("head") or settings["images"])  # Older releases' JSON has no head.
    has_degrees = settings["trainer"] in (None, "hyperparallel") and is_plain
    splits_experts = report.experts if has_degrees else None
    is_mapped = settings.get("device_map", 1) > 1
    if state > report.peak_bytes / 5:
        if is_mapped:
            how = "a larger --device-map spreads them over more devices"
        elif settings["trainer"] == "megatron":
            how = "--tp, --pp and --ep split them, and more ranks share the optimizer's state"
        elif settings["zero"]:
            how = "--zero 3 shards them all" if settings["zero"] < 3 else "--fit devices finds enough ranks"
        elif settings["replicas"] > 1 and not splits_experts:
            wider = settings["fsdp"] * settings["replicas"]
            how = f"--fsdp {wider} shards them over the ranks that now replicate them"
        elif splits_experts and settings["ep"] < splits_experts:
            how = f"--ep N splits the {report.experts} experts, and --fsdp N and --pp N the rest"
        elif splits_experts:
            how = "more ranks for --fsdp and --pp split them further"
        elif settings["fsdp"] > 1:
            how = "more ranks shard them further, and --fit devices finds how many"
        elif settings["trainer"] not in (None, "hyperparallel"):
            how = "--zero 3 with --world-size N shards them, and so does --fsdp N"
        else:
            how = "--fsdp N shards them, and --fit devices finds N"
        yield f"Weights, gradients and optimizer state take {size(state)}: {how}."
    is_adam = settings["optimizer"] == "adamw" and not settings["offload"]
    if is_adam and not is_mapped and report.optimizer_bytes > report.peak_bytes / 5:
        yield "--offload optimizer keeps AdamW's moments on the host."
    if settings["fsdp"] > 1 and not settings["reshard_after_forward"]:
        yield "--reshard-after-forward frees each layer's gathered weights."
    if settings["fsdp"] > 1 and settings["grad_sync"] == "last" and settings["micro_batches"] > 1:
        yield "--grad-sync every --reshard-after-backward keeps weights and gradients sharded between micro-batches."


def _for_update(report: Figures) -> Iterator[str]:
    if report.settings["optimizer"] == "adamw" and report.settings["optimizer_kernel"] != "fused":
        passes = max(report.phase_peak_bytes["forward"], report.phase_peak_bytes["backward"])
        yield f"AdamW's temporaries set the peak. --optimizer-kernel fused has none; the passes reach {size(passes)}."


def _for_activations(report: Figures) -> Iterator[str]:
    settings = report.settings
    in_layers = sum(
        nbytes for module, nbytes in report.saved_by_module.items() if any(map(str.isdigit, module.split(".")))
    )
    if report.kept and report.kept["bytes"] and settings["activation_budget"] != "auto":
        yield f"The activation budget keeps {size(report.kept['bytes'])}: --activation-budget auto keeps what fits."
    elif settings["recompute_layers"] is not None and settings["recompute"] == "full":
        yield "--recompute-layers with more layers drops more of what is saved for backward."
    elif settings["recompute"] != "full" and in_layers > report.saved_bytes / 5:
        yield f"--recompute full drops most of the {size(in_layers)} that the layers save for backward."
    if settings["plan"] == "none":
        yield "--plan fused --compare shows what the fused operators would save."
    if settings["tp"] > 1 and not settings["sequence_parallel"]:
        yield "--sequence-parallel splits the activations that TP's ranks now all hold."
    if settings["seq_len"] and report.fit is None:
        yield "--fit seq-len and --fit batch-size find how many tokens do fit."


def _for_pipeline(report: Figures) -> Iterator[str]:
    settings, peaks = report.settings, [stage["peak_bytes"] for stage in report.stages]
    if settings["pp"] > 1 and settings["pp_schedule"] == "gpipe" and settings["micro_batches"] > settings["pp"]:
        yield "--pp-schedule 1f1b keeps fewer micro-batches alive."
    fullest = report.stages[peaks.index(max(peaks))]
    if settings["pp"] > 1 and min(peaks) < 0.8 * max(peaks) and len(fullest["layers"]) > settings["pp_chunks"]:
        yield f"The stages are uneven: --pp-split can give stage {fullest['stage']} fewer layers."
