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
from hp_census._inputs.layout import MOST_RANKS, Layout, must_divide
from hp_census._inputs.speeds import Speed, read_overrides
from hp_census._inputs.zero import ZeroConfig

DTYPES = ("bfloat16", "float16", "float32")
BACKENDS = ("auto", "eager", "torch", "triton", "ascendc", "ascendc_bundled", "omni")
PRECISIONS = ("pure", "mixed", "master")
RECOMPUTE = ("none", "selective", "alternate", "full")
OPTIMIZER_KERNELS = ("auto", "fused", "foreach", "loop")
OFFLOADS = ("optimizer", "parameters", "activations", "attention")
CP_SCHEMES = ("ulysses", "gather")
PP_SCHEDULES = ("1f1b", "gpipe", "interleaved")
PARTS = ("tower", "projector", "language")
OPTIMIZERS = ("adamw", "muon", "sgd", "none")
FITS = ("seq-len", "batch-size", "devices")
MOST_TOKENS = 1 << 24
MOST_BATCH_TOKENS = 1 << 26  # The input ids take real memory on this computer.
MOST_ROWS = 1 << 16
MOST_LAYERS = 4096
MOST_MICRO_BATCHES = 4096
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


@dataclass(frozen=True)
class Plan:
    """Which modules to replace: `fused`, `none`, or those that the file at `path` lists."""

    name: str
    path: Path | None = None
    is_part_of_job: bool = False  # A job's own file may name modules that we lack. A file given to --plan may not.


STOCK = Plan("none")


class Trainer(NamedTuple):
    """What a search may change in a job that a trainer's file describes."""

    keys: Mapping[str, str]  # The file's key for each of `Job`'s fields that may change.
    spell: Callable[[str, Any], Any]  # Gives a field's value as the file writes it.
    name: str = "hyperparallel"
    shards_over_all: bool = False  # Whether its FSDP degree is always the number of ranks.

    @property
    def is_data_parallel(self) -> bool:
        """Whether it is built on Transformers' `Trainer`, with no other degree and no selective recomputation."""
        return self.name != "hyperparallel"


@dataclass(frozen=True)
class Job(Layout):
    """One training set-up, without the model. The fields before `zero_config` are the flags of `hp-census`."""

    seq_len: int = 4096
    batch_size: int = 1
    global_batch: int | None = None
    plan: Plan = Plan("fused")
    backend: str = "auto"
    device: Device = DEVICES["910b3"]
    cann: str | None = None
    memory: int | None = None
    node_size: int | None = None
    speed: tuple[tuple[str, Any], ...] = ()
    recompute: str = "none"
    recompute_layers: tuple[int, ...] | None = None
    optimizer: str = "adamw"
    optimizer_kernel: str = "auto"
    momentum: bool = False
    amsgrad: bool = False
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float = 0.0
    dpo: bool = False
    loss_chunk: int | None = None
    offload: tuple[str, ...] = ()
    dense_mask: bool = False
    vision: bool = False
    freeze: tuple[str, ...] = ()
    images: int = 0
    image_pixels: int = 512 * 512
    zero_config: ZeroConfig = field(default_factory=ZeroConfig)
    accumulation: int | None = None  # The micro-batches of a step, where a file gives those and no global batch.
    ddp_buckets: bool = False  # Whether replicas sum their gradients in a second copy, as under `Trainer`.
    selective_log_softmax: bool = False  # How DPO gets its log-probabilities.
    padded_from: int | None = None  # The fewest rows of a batch that comes with padding, and so with a mask.
    notes: tuple[str, ...] = field(default=(), compare=False)
    unpriced: tuple[str, ...] = field(default=(), compare=False)  # What a job's file asks for and no field holds.
    trainer: Trainer | None = field(default=None, compare=False)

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
            return self.accumulation or (1 if self.pp == 1 else 2 * self.pp)
        return -(-self.global_batch // (self.batch_size * self.dp))

    @property
    def uses_fsdp(self) -> bool:
        return self.fsdp > 1 or self.expert_shards > 1 or ("parameters" in self.offload and not self.zero)

    @property
    def has_ddp_buckets(self) -> bool:
        return self.ddp_buckets and self.replicas > 1 and not self.uses_fsdp and not self.zero

    def with_zero_as_fsdp(self) -> "Job":
        """The job under an FSDP that shards the optimizer as ZeRO does, and moves as many bytes as its stage 3."""
        sharding: dict[str, Any] = {"zero": 0, "world_size": self.ranks, "fsdp": self.ranks, "comm_fusion": False}
        passes: dict[str, Any] = {"grad_sync": "every", "reshard_after_forward": True, "reshard_after_backward": True}
        return dataclasses.replace(self, reduce_dtype=self.dtype, **sharding, **passes)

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
        if self.pp > 1 and self.micro_batches > MOST_MICRO_BATCHES:
            raise LayoutError(
                f"--global-batch makes {self.micro_batches:,} micro-batches, "
                f"and a pipeline is priced with at most {MOST_MICRO_BATCHES:,}"
            )
        if self.chunks > 1:  # torch's interleaved schedule runs the micro-batches in equal rounds.
            rounds = max(1, self.micro_batches // self.pp)
            if self.micro_batches % rounds:
                must_divide("--pp", self.pp, "the micro-batches of an interleaved step", self.micro_batches)
        for name, others in (
            ("dpo", ("cp", "pp", "loss_chunk", "loss_parallel")),
            ("images", ("cp", "pp", "dense_mask")),
        ):
            for other in others if getattr(self, name) else ():
                if getattr(self, other) != getattr(Job, other):
                    raise LayoutError(f"--{name} is not priced with --{other.replace('_', '-')}")
        if self.zero and self.optimizer == "muon":
            raise LayoutError("--zero is not priced with Muon")
        if self.zero in (1, 2) and "parameters" in self.offload:
            raise LayoutError("--offload parameters needs --zero 3")
        if self.loss_chunk and self.tp > 1:
            raise LayoutError("--loss-chunk needs the whole output head, which --tp splits: use --loss-parallel")


@functools.lru_cache(maxsize=16)
def _overridden(speed: Speed, node_size: int | None, overrides: tuple[tuple[str, Any], ...]) -> Speed:
    return dataclasses.replace(speed, node_size=node_size or speed.node_size, **dict(overrides))


def read_setting(setting: str, value: object, origin: str | None = None) -> Any:
    """Parse and check the value of one of `Job`'s fields. An error names `origin`, which defaults to the flag."""
    return _READERS[setting](origin or f"--{setting.replace('_', '-')}", value)


def _dtype(name: str, value: object) -> str:
    return parsing.choice(name, str(value).removeprefix("torch."), DTYPES, _DTYPE_ALIASES)


def _device(name: str, value: object) -> Device:
    text = re.sub(r"^ascend[ _-]?", "", str(value).strip().lower())
    return DEVICES[parsing.choice(name, text, DEVICES, {"npu": "910b3", "910b": "910b3", "a3": "910c", "gpu": "cuda"})]


def _cann(name: str, value: object) -> str:
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}(\.[\w.-]{1,30})?", str(value).strip()):
        raise CensusError(f"{name} must be a CANN release such as 9.0.0 or 8.3.RC1, not {parsing.shown(value)}")
    return str(value).strip()


def _plan(name: str, value: object) -> Plan:
    if str(value).strip().lower() in ("fused", "none"):
        return Plan(str(value).strip().lower())
    if not isinstance(value, str | os.PathLike) or not os.path.exists(os.path.expanduser(value)):
        raise CensusError(f"{name} must be fused, none or a file, and there is no file {parsing.shown(str(value))}")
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


def _split(name: str, value: object) -> tuple[int, ...]:
    return tuple(parsing.count(name, item, most=MOST_LAYERS) for item in parsing.items(value))


def _offload(name: str, value: object) -> tuple[str, ...]:
    chosen = {parsing.choice(name, item, (*OFFLOADS, "none")) for item in parsing.items(value)}
    return tuple(what for what in OFFLOADS if what in chosen)


def _parts(name: str, value: object) -> tuple[str, ...]:
    chosen = {parsing.choice(name, item, (*PARTS, "none")) for item in parsing.items(value)}
    return tuple(part for part in PARTS if part in chosen)


def _targets(name: str, value: object) -> tuple[str, ...]:
    """No names stand for every linear layer."""
    names = tuple(word for item in parsing.items(value) for word in item.split())
    return () if len(names) == 1 and names[0].lower() in ("all", "all-linear") else names


_DEGREES = ("world_size", "fsdp", "tp", "ep", "expert_fsdp", "cp", "ulysses_degree", "pp", "pp_chunks")
_SWITCHES = ("sequence_parallel", "loss_parallel", "reshard_after_forward", "reshard_after_backward", "comm_fusion")
_READERS: dict[str, Callable[[str, object], Any]] = {
    **dict.fromkeys(_DEGREES, functools.partial(parsing.count, most=MOST_RANKS)),
    **dict.fromkeys((*_SWITCHES, "momentum", "amsgrad", "dense_mask", "vision", "dpo", "fp32_frozen"), parsing.boolean),
    **dict.fromkeys(("seq_len", "global_batch", "loss_chunk"), functools.partial(parsing.count, most=MOST_TOKENS)),
    "batch_size": functools.partial(parsing.count, most=MOST_ROWS),
    "lora": functools.partial(parsing.count, most=MOST_ROWS),
    "prefetch": functools.partial(parsing.count, most=MOST_LAYERS),
    "ep_imbalance": functools.partial(parsing.number, least=1, most=MOST_RANKS),
    "zero": functools.partial(parsing.count, least=0, most=3),
    "lora_targets": _targets,
    "lora_dropout": functools.partial(parsing.number, least=0, most=1),
    "freeze": _parts,
    "images": functools.partial(parsing.count, least=0, most=MOST_LAYERS),
    "image_pixels": functools.partial(parsing.count, most=MOST_BATCH_TOKENS),
    "memory": parsing.size,
    "node_size": functools.partial(parsing.count, most=MOST_RANKS),
    "speed": read_overrides,
    "dtype": _dtype,
    "reduce_dtype": _dtype,
    "device": _device,
    "cann": _cann,
    "plan": _plan,
    "recompute_layers": _layers,
    "pp_split": _split,
    "offload": _offload,
    "fsdp_units": lambda name, value: tuple(parsing.items(value)),
    "precision": functools.partial(parsing.choice, choices=PRECISIONS),
    "backend": functools.partial(parsing.choice, choices=BACKENDS),
    "optimizer": functools.partial(parsing.choice, choices=OPTIMIZERS),
    "optimizer_kernel": functools.partial(parsing.choice, choices=OPTIMIZER_KERNELS),
    "grad_sync": functools.partial(parsing.choice, choices=("every", "last")),
    "cp_scheme": functools.partial(parsing.choice, choices=CP_SCHEMES, aliases={"allgather": "gather"}),
    "pp_schedule": functools.partial(parsing.choice, choices=PP_SCHEDULES, aliases={"interleaved_1f1b": "interleaved"}),
    "pp_buffers": functools.partial(parsing.choice, choices=("all", "in-flight")),
    # YAML reads a bare `off` as false.
    "recompute": functools.partial(parsing.choice, choices=RECOMPUTE, aliases={"off": "none", "false": "none"}),
    "fit": functools.partial(parsing.choice, choices=FITS, aliases={"seq_len": "seq-len", "batch_size": "batch-size"}),
}
SETTINGS = tuple(name for name in _READERS if name != "fit")
