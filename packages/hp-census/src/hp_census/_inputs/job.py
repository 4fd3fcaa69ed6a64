"""The settings of a job. Nothing here imports torch, so a mistake in a flag is reported at once."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs import parsing
from hp_census._inputs.devices import DEVICES, Device
from hp_census._inputs.layout import MOST_LAYERS, MOST_RANKS, Layout, must_divide
from hp_census._inputs.options import SWITCH, Kind, choice, count, flag_of, number, options_of, section, some_of
from hp_census._inputs.quantization import BITSANDBYTES, METHODS, Quantization
from hp_census._inputs.speeds import Speed, read_overrides
from hp_census._inputs.verl_options import VerlOptions
from hp_census._inputs.zero import ZeroConfig

BACKENDS = ("auto", "eager", "torch", "triton", "ascendc", "ascendc_bundled", "fla", "omni")
MOST_BATCH_TOKENS = 1 << 26  # The input ids take real memory on this computer.
MOST_ROWS = 1 << 16
MOST_MICRO_BATCHES = 4096
_TOKENS = count(1 << 24)
_OFFLOADS = some_of("optimizer", "parameters", "activations", "attention")
_model, _chip, _training = section("model"), section("device"), section("training")
_objective = section("objective")


@dataclass(frozen=True)
class Plan:
    """Which modules to replace: `fused`, `vendor`, `none`, or those that the file at `path` lists."""

    name: str
    path: Path | None = None
    is_part_of_job: bool = False  # A job's own file may name modules that we lack. A file given to --plan may not.


STOCK, VENDOR = Plan("none"), Plan("vendor")


class Trainer(NamedTuple):
    """What a search may change in a job that a trainer's file describes."""

    keys: Mapping[str, str]  # The file's key for each of `Job`'s fields that may change.
    spell: Callable[[str, Any], Any]  # Gives a field's value as the file writes it.
    name: str = "hyperparallel"
    shards_over_all: bool = False  # Whether its FSDP degree is always the number of ranks.

    @property
    def is_data_parallel(self) -> bool:
        """Whether it is built on Transformers' `Trainer`, with no other degree and no selective recomputation."""
        return self.name not in ("hyperparallel", "torchrun")


class Objective(NamedTuple):
    """What the options need to know of a training objective."""

    heads: tuple[str, ...]  # The trainers that have it. The first is the default.
    frozen: str | None = None  # The model that it compares the policy with: a "reference" or a "teacher".
    generates: bool = False


_HEADS = ("llamafactory", "ms-swift", "trl")
OBJECTIVES = {
    "sft": Objective((*_HEADS, "verl")),
    "dpo": Objective(_HEADS, "reference"),
    "kto": Objective(_HEADS, "reference"),
    "grpo": Objective(("trl", "ms-swift", "verl"), "reference", generates=True),
    "rloo": Objective(("trl", "ms-swift"), "reference", generates=True),
    "distillation": Objective(("trl", "ms-swift"), "teacher", generates=True),
}


class MegatronOptimizer(NamedTuple):
    """How Megatron keeps a trained weight's gradient and its optimizer's state."""

    is_distributed: bool = True
    gradient_itemsize: int = 4
    moment_itemsizes: tuple[int, int] = (4, 4)
    is_precision_aware: bool = False
    offloaded_share: float = 1.0  # Of the state, under --offload optimizer.


class WeightSync(NamedTuple):
    """How ms-swift gathers ZeRO-3's weights for a rollout engine."""

    batches: int | None = None  # The parts into which the layers are divided. By default all weights come at once.
    engine_ranks: int = 1  # The devices that share one copy of the engine's own weights.


class FreezeTuning(NamedTuple):
    """What trains under LLaMA-Factory's `finetuning_type: freeze`."""

    layers: int = 2  # So many from the end, or if it is negative from the start.
    modules: tuple[str, ...] = ()  # The parts of those layers. No names stand for all.
    others: tuple[str, ...] = ()  # Modules outside the layers.


class KeptLayer(NamedTuple):
    """What an activation budget decides for one layer: it keeps "nothing", its "attention" or the whole "layer"."""

    keeps: str = "nothing"
    bytes: int = 0
    passing_forward: int = 0  # What other layers hold during its forward, beyond what they keep.
    passing_backward: int = 0


def _device(name: str, value: object) -> Device:
    text = re.sub(r"^ascend[ _-]?", "", str(value).strip().lower())
    return DEVICES[parsing.choice(name, text, DEVICES, {"npu": "910b3", "910b": "910b3", "a3": "910c", "gpu": "cuda"})]


def _cann(name: str, value: object) -> str:
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}(\.[\w.-]{1,30})?", str(value).strip()):
        raise CensusError(f"{name} must be a CANN release such as 9.0.0 or 8.3.RC1, not {parsing.shown(value)}")
    return str(value).strip()


def _plan(name: str, value: object) -> Plan:
    if str(value).strip().lower() in ("fused", "vendor", "none"):
        return Plan(str(value).strip().lower())
    if not isinstance(value, str | os.PathLike) or not os.path.exists(os.path.expanduser(value)):
        raise CensusError(f"{name} must be fused, vendor, none or a file; there is no file {parsing.shown(str(value))}")
    return Plan(str(value), Path(value).expanduser())


def _layers(name: str, value: object) -> tuple[int, ...]:
    """A number stands for that many layers from the first. A list, such as `0,2,8-11` or `5,`, names the layers."""
    if not isinstance(value, list | tuple | range) and not re.search("[,-]", str(value).strip()[1:]):
        return tuple(range(parsing.count(name, value, least=0, most=MOST_LAYERS)))
    chosen: set[int] = set()
    for item in parsing.items(value):
        first, last = (parsing.count(name, end, least=0, most=MOST_LAYERS) for end in (item.split("-", 1) * 2)[:2])
        if last < first:
            raise CensusError(f"{name} must be a count or a list such as 0,2,8-11, not {parsing.shown(value)}")
        chosen.update(range(first, last + 1))
    return tuple(sorted(chosen))


def _budget(name: str, value: object) -> int | str:
    text = str(value).strip().lower()
    if text == "auto":
        return text
    if re.fullmatch(r"0+ ?([kmgt]i?)?b?", text):
        return 0
    try:
        return parsing.size(name, value)
    except CensusError:
        raise CensusError(f"{name} must be a size such as 20GiB, or auto, not {parsing.shown(value)}") from None


def _model_name(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise CensusError(f"{name} must name a model, not {parsing.shown(value)}")
    return str(value)


def _targets(name: str, value: object) -> tuple[str, ...]:
    """No names stand for every linear layer."""
    names = tuple(word for item in parsing.items(value) for word in item.split())
    return () if len(names) == 1 and names[0].lower() in ("all", "all-linear") else names


@dataclass(frozen=True)
class Job(Layout):
    """One training set-up, without the model."""

    seq_len: int = _model(4096, _TOKENS, "tokens in a sequence, as 32768 or 32k")
    batch_size: int = _model(1, count(MOST_ROWS), "sequences on one rank at once")
    plan: Plan = _model(Plan("fused"), Kind(_plan), "fused (default), vendor, none, or a file")  # noqa: RUF009
    backend: str = _model("auto", choice(*BACKENDS))
    dense_mask: bool = _model(False, SWITCH, "the batch brings a mask of every token by every token")
    mtp_layers: int = _model(0, count(16, least=0), "train N multi-token prediction layers too")
    vision: bool = _model(False, SWITCH, "train a multimodal model's encoders too")
    freeze: tuple[str, ...] = _model((), some_of("tower", "projector", "language"), "the parts that do not train")
    images: int = _model(0, count(MOST_LAYERS, least=0), "images in each sequence")
    image_pixels: int = _model(512 * 512, count(MOST_BATCH_TOKENS), "pixels in an image")

    device: Device = _chip(DEVICES["910b3"], Kind(_device, choices=tuple(DEVICES)))  # noqa: RUF009
    memory: int | None = _chip(None, Kind(parsing.size, "SIZE"), "for tensors, as 58GiB (default: the chip's)")
    cann: str | None = _chip(None, Kind(_cann, "VERSION"), "the CANN release (default: installed, else 9.0.0)")
    node_size: int | None = _chip(None, count(MOST_RANKS), "devices that the fast links join (default: the usual)")
    speed: tuple[tuple[str, Any], ...] = _chip(
        (), Kind(read_overrides, "KEY=VALUE", "append"), "change a figure of the chip, as network_gbps=50"
    )

    global_batch: int | None = _training(None, _TOKENS, "sequences in a step; more than one pass accumulates")
    # YAML reads a bare `off` as false.
    recompute: str = _training("none", choice("none", "selective", "alternate", "full", off="none", false="none"))
    recompute_layers: tuple[int, ...] | None = _training(None, Kind(_layers, "N"), "the first N, or a list: 0,2,8-11")
    activation_budget: int | str | None = _training(
        None, Kind(_budget, "SIZE"), "how much the peak may rise so that less is recomputed: 20GiB, or auto"
    )
    optimizer: str = _training("adamw", choice("adamw", "muon", "sgd", "none"))
    optimizer_kernel: str = _training("auto", choice("auto", "fused", "foreach", "loop"))
    momentum: bool = _training(False, SWITCH, "SGD with momentum")
    amsgrad: bool = _training(False, SWITCH, "AdamW with a third moment")
    lora: int | None = _training(None, count(MOST_ROWS, "RANK"), "freeze the model, and train adapters on it")
    lora_targets: tuple[str, ...] = _training((), Kind(_targets, "LIST"), "adapt only these, such as q_proj,v_proj")
    lora_dropout: float = _training(0.0, number(0, 1, "P"), "dropout before each adapter")
    quantize: str = _training("none", choice("none", *METHODS), "LoRA's base, unless its config says")
    double_quant: bool = _training(True, SWITCH, "the scales of a 4-bit base are quantized too")
    loss_chunk: int | None = _training(None, _TOKENS, "build the logits of N positions at a time")
    offload: tuple[str, ...] = _training((), _OFFLOADS, "what the host keeps")

    objective: str = _objective("sft", choice(*OBJECTIVES, gkd="distillation"))
    dpo: bool = _objective(False, SWITCH, "the same as --objective dpo")
    head: str | None = _objective(None, choice(*_HEADS, "verl"), "the trainer whose code scores the tokens")
    reference: bool = _objective(True, SWITCH, "a frozen reference model scores each sample too")
    teacher: str | None = _objective(None, Kind(_model_name, "MODEL"), "the model to distil from")
    completion_len: int | None = _objective(None, _TOKENS, "the tokens of a sequence that follow its prompt")
    rollout: str | None = _objective(None, choice("model", "colocate", "server", "none"), "what generates")
    rollout_batch: int | None = _objective(None, count(MOST_ROWS), "sequences that a rank's model generates at once")
    rollout_share: float | None = _objective(None, number(0.01, 1, "P"), "a colocated engine's share of the device")
    rollout_sleeps: bool = _objective(False, SWITCH, "that engine frees its memory while the model trains")

    kept: tuple[KeptLayer, ...] = ()  # For each of the decoder's layers, once the budget has been shared out.

    # Only a trainer's files give the rest.
    zero_config: ZeroConfig = field(default_factory=ZeroConfig)
    quantization: Quantization = field(default_factory=Quantization)
    verl: VerlOptions = field(default_factory=VerlOptions)
    frozen_dtype: str | None = None  # That of the frozen weights under autocast, if it is not the job's own.
    recomputes_frozen: bool = True  # Whether a layer with nothing to train is checkpointed too.
    fp32_norms: bool = False  # Whether the trainer widens the norms' frozen weights.
    megatron: MegatronOptimizer | None = None
    rollout_offloads: tuple[str, ...] = ()  # The "model" and the "optimizer" may wait on the host while an engine runs.
    classes: int = 0  # The outputs of a classifier's layer, which replaces the model's head.
    # The scores may instead be the logits of two of the head's "tokens", or come from a "value" head beside it.
    classifier: str = "layer"
    documents: int = 1  # The sequences of a reranker's sample.
    modules_to_save: tuple[str, ...] = ()  # Under LoRA, a copy of each of these modules trains whole.
    dora: bool = False  # Whether each adapted weight also has a trained magnitude.
    freeze_tuning: FreezeTuning | None = None
    token_weights: str | None = None  # LLaMA-Factory weighs each token's loss as "dft" or "eaft" does.
    trains_encoders: bool = False  # Whether, beside LoRA on the language model, the tower and projector train whole.
    divergence_beta: float = 0.5  # ms-swift distils by the forward KL at 0, the reverse at 1, and else Jensen-Shannon.
    weight_sync: WeightSync | None = None
    liger: str | None = None  # Liger's kernels replace the "layers", or those and the "loss".
    has_pairs: bool = False  # Whether a sample is two sequences, under an objective other than DPO.
    splits_half_loss: bool = False  # Whether, under CP, the trainer takes the cross-entropy of unwidened logits.
    split_loss_chunk: int | None = None  # The tokens of which it takes that cross-entropy at once.
    accumulation: int | None = None  # The micro-batches of a step, where a file gives those and no global batch.
    ddp_buckets: bool = False  # Whether replicas sum their gradients in a second copy, as under `Trainer`.
    reshards_root: bool = False  # Whether FSDP frees the root after the forward, as it does the other units.
    reads_logits: bool = False  # Whether an option of the trainer needs the policy's logits, even under `hp-fuse`.
    has_flash_attention: bool = False  # Its kernel takes windows and samples' ends as numbers, so no mask is built.
    padded_from: int | None = None  # The fewest rows of a batch that comes with padding, and so with a mask.
    notes: tuple[str, ...] = field(default=(), compare=False)
    unpriced: tuple[str, ...] = field(default=(), compare=False)  # What a job's file asks for and no field holds.
    # What the file leaves open, and can only lower the peak. It counts as unpriced where the job is over the capacity.
    savings: tuple[str, ...] = field(default=(), compare=False)
    trainer: Trainer | None = field(default=None, compare=False)

    @property
    def completion_tokens(self) -> int:
        """How many tokens of a sequence are scored. The first never is."""
        usual = self.seq_len // 2 if self.rollout else self.seq_len
        return max(min(self.completion_len or usual, self.seq_len - 1), 1)

    @property
    def sequences_per_sample(self) -> int:
        """A batch of pairs has the chosen sequences and then the rejected ones."""
        return 2 if self.dpo or self.has_pairs else self.documents

    @property
    def generated_at_once(self) -> int:
        """The sequences in the cache of a rank's own model. By default they are all that its step trains on."""
        if self.rollout != "model":
            return 0
        return self.rollout_batch or self.batch_size * self.micro_batches

    @property
    def capacity(self) -> int | None:
        return self.memory or self.device.usable(self.process_groups)

    @property
    def speeds(self) -> Speed:
        """The device's row of the table, with what --speed and --node-size change in it."""
        return _overridden(self.device.speed, self.node_size, self.speed)

    @property
    def micro_batches(self) -> int:
        """How many a rank runs in one step. Without a global batch, a pipeline gets enough to reach a steady state."""
        if self.global_batch is None:
            return self.accumulation or (1 if self.pp == 1 else self.pp_micro_batches or 2 * self.pp)
        return -(-self.global_batch // (self.batch_size * self.dp))

    @property
    def flush_size(self) -> int:
        """How many micro-batches a pipeline runs before it drains. A step accumulates over its flushes."""
        if self.pp == 1 or self.pp_micro_batches is None:
            return self.micro_batches
        return min(self.pp_micro_batches, self.micro_batches)

    @property
    def flushes(self) -> int:
        return self.micro_batches // self.flush_size

    @property
    def is_ours(self) -> bool:
        """Whether `fuse` or `hp-fuse` applies the plan."""
        return self.plan not in (STOCK, VENDOR) and (self.trainer is None or self.trainer.name != "hyperparallel")

    @property
    def suits_budget(self) -> bool:
        """Whether an activation budget is worth suggesting, because `fuse` or `hp-fuse` could pass it."""
        return self.is_ours and self.pp == self.device_map == 1 and not {"activations", "attention"} & set(self.offload)

    def recomputes(self, number: int | None) -> bool:
        """Whether the backward calls this layer again. None stands for a layer of an encoder."""
        if number is not None and self.kept and self.kept[number].keeps == "layer":
            return False
        return self.recompute != "none" and (self.recompute_layers is None or number in self.recompute_layers)

    @property
    def uses_fsdp(self) -> bool:
        return self.fsdp > 1 or self.expert_shards > 1 or ("parameters" in self.offload and not self.zero)

    @property
    def autocasts(self) -> bool:
        return self.weight_dtype != self.dtype and not self.uses_fsdp

    @property
    def has_half_adapters(self) -> bool:
        return self.quantization.half_adapters and self.quantize in BITSANDBYTES and not self.zero

    @property
    def has_ddp_buckets(self) -> bool:
        return self.ddp_buckets and self.replicas > 1 and not self.uses_fsdp and not self.zero

    @property
    def update_kernel(self) -> str:
        """How the optimizer updates. By default torch takes all parameters at once, except on a CPU."""
        default = "loop" if self.device.type == "cpu" else "foreach"
        return default if self.optimizer_kernel == "auto" else self.optimizer_kernel

    def check(self) -> None:
        """Raise LayoutError unless the degrees divide the ranks and the sequence."""
        self.check_degrees()
        must_divide("--cp", self.cp, "--seq-len", self.seq_len)
        if self.sequence_parallel:
            tokens = "a rank's tokens, which --sequence-parallel splits"
            must_divide("--tp", self.tp, tokens, self.seq_len // self.cp)
        must_divide("--pp-micro-batches", self.flush_size, "a rank's micro-batches", self.micro_batches)
        if self.pp > 1 and self.flush_size > MOST_MICRO_BATCHES:
            raise LayoutError(
                f"--global-batch makes {self.flush_size:,} micro-batches, "
                f"and a pipeline is priced with at most {MOST_MICRO_BATCHES:,}"
            )
        if self.chunks > 1:  # torch's interleaved schedule runs the micro-batches in equal rounds.
            rounds = max(1, self.flush_size // self.pp)
            if self.flush_size % rounds:
                must_divide("--pp", self.pp, "the micro-batches of an interleaved step", self.flush_size)
        objective = "--dpo" if self.dpo else f"--objective {self.objective}"
        has_engine = self.head == "ms-swift" and self.rollout in ("colocate", "server") and self.megatron is None
        for applies, setting, others in (
            (self.head == "trl", "--head trl", ("tp", "cp", "pp", "loss_chunk", "loss_parallel")),
            (self.head is not None, objective, ("pp", "loss_chunk")),
            (self.head is not None and not (self.head == "verl" and self.trainer), objective, ("cp",)),
            (self.head == "verl", "--head verl", ("tp", "ep")),
            (self.head is not None and self.megatron is None, objective, ("loss_parallel",)),
            (self.classes > 0, "a classifier", ("loss_chunk", "loss_parallel", "mtp_layers", "objective")),
            (OBJECTIVES[self.objective].generates, objective, ("tp", "ep", "dense_mask")),
            (OBJECTIVES[self.objective].generates and self.head != "verl" and not has_engine, objective, ("images",)),
            (self.quantize != "none", "--quantize", ("tp",)),
            (self.head is not None, objective, ("mtp_layers",)),
            (self.device_map > 1, "--device-map", ("mtp_layers", "offload", "activation_budget")),
            (self.images > 0, "--images", ("cp", "pp", "dense_mask")),
        ):
            for other in others if applies else ():
                if getattr(self, other) != getattr(Job, other):
                    raise LayoutError(f"{setting} is not priced with {flag_of(other)}")
        if self.activation_budget and {"activations", "attention"} & set(self.offload):
            raise LayoutError("--activation-budget is not priced with offloaded activations")
        if self.activation_budget == "auto" and self.capacity is None:
            raise LayoutError("--activation-budget auto needs --memory, since this device's memory is not known")
        if self.quantize != "none" and not self.lora:
            raise CensusError("--quantize needs --lora RANK, since quantized weights do not train")
        if self.zero and self.optimizer == "muon":
            raise LayoutError("--zero is not priced with Muon")
        if self.zero in (1, 2) and "parameters" in self.offload:
            raise LayoutError("--offload parameters needs --zero 3")
        if self.loss_chunk and self.tp > 1:
            raise LayoutError("--loss-chunk needs the whole output head, which --tp splits: use --loss-parallel")


SETTINGS = options_of(Job)


@functools.lru_cache(maxsize=16)
def _overridden(speed: Speed, node_size: int | None, overrides: tuple[tuple[str, Any], ...]) -> Speed:
    return dataclasses.replace(speed, node_size=node_size or speed.node_size, **dict(overrides))


def read_setting(setting: str, value: object, origin: str | None = None) -> Any:
    """Parse and check the value of one of `Job`'s fields. An error names `origin`, which defaults to the flag."""
    return SETTINGS[setting].kind.read(origin or flag_of(setting), value)
