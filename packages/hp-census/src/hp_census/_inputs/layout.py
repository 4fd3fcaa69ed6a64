"""How a job is spread over its ranks, and in which precision. Every degree is checked here."""

import itertools
import math
from dataclasses import dataclass

from hp_census._errors import LayoutError
from hp_census._inputs import parsing
from hp_census._inputs.options import SWITCH, Kind, choice, count, number, section

MOST_RANKS = 1 << 14
MOST_LAYERS = 4096
DTYPES = ("bfloat16", "float16", "float32")
AXIS_NAMES = ("tp", "ep", "cp", "pp")  # The options that hold the parallel axes' degrees, in the order of a report.

_dtypes = choice(*DTYPES, bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32")
_DTYPE = _dtypes._replace(read=lambda name, value: _dtypes.read(name, str(value).removeprefix("torch.")))
_RANKS = count(MOST_RANKS)
_NAMES = Kind(lambda name, value: tuple(parsing.items(value)), "LIST")
_LAYERS = Kind(lambda name, value: tuple(count(MOST_LAYERS).read(name, each) for each in parsing.items(value)), "LIST")
_precision, _parallel, _fsdp = section("precision"), section("parallelism"), section("details of FSDP")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The fields are flags of `hp-census`. None stands for a default that follows from the other fields.

    The mesh is HyperParallel's: from the outermost axis inwards, pipeline, data, context and tensor parallelism.
    FSDP shards over the data and context axes together. Expert parallelism adds no ranks: it regroups a stage's.
    """

    dtype: str = _precision("bfloat16", _DTYPE, "what the model computes in")
    precision: str = _precision(
        "mixed", choice("mixed", "master", "pure"), "fp32 weights, --dtype with an fp32 main copy, or all in --dtype"
    )
    reduce_dtype: str | None = _precision(None, _DTYPE, "of FSDP's reduction, by default that of the gradients")
    fp32_frozen: bool = _precision(True, SWITCH, "--precision mixed keeps frozen weights in fp32 too")

    world_size: int | None = _parallel(None, _RANKS, "all ranks (default: the fewest that the degrees need)")
    fsdp: int = _parallel(1, _RANKS, "shard over N ranks with FSDP2; the ranks left over replicate")
    zero: int = _parallel(0, count(3, "STAGE", least=0), "shard over the replicas with DeepSpeed's ZeRO 1, 2 or 3")

    fsdp_units: tuple[str, ...] = _fsdp((), _NAMES, "units beside the layers: embedding, head, classes or names")
    reshard_after_forward: bool = _fsdp(True, SWITCH, "free a layer's gathered weights")
    reshard_after_backward: bool | None = _fsdp(None, SWITCH, "free after each backward (default: on without --pp)")
    grad_sync: str | None = _fsdp(None, choice("every", "last"), "micro-batches that reduce (default: last with --pp)")
    prefetch: int = _fsdp(1, count(MOST_LAYERS), "units that FSDP gathers ahead")
    comm_fusion: bool = _fsdp(True, SWITCH, "one collective for a unit, not for each weight")

    tp: int = _parallel(1, _RANKS, "split the weights over N ranks with tensor parallelism")
    sequence_parallel: bool = _parallel(False, SWITCH, "split the tokens between TP's blocks")
    regather: bool = _parallel(True, SWITCH, "with that, a block gathers its input again in the backward")
    loss_parallel: bool = _parallel(False, SWITCH, "leave the logits split over TP's ranks")

    ep: int = _parallel(1, _RANKS, "split the experts over N ranks")
    expert_fsdp: int | None = _parallel(None, _RANKS, "shard a rank's experts (default: what --ep leaves of FSDP)")
    ep_imbalance: float | None = _parallel(
        None, number(1, MOST_RANKS, "X"), "a rank's experts get X times their share (default: 1, with a margin)"
    )
    ep_by_node: bool = _parallel(True, SWITCH, "a token crosses the network once for each node, as with DeepEP")
    ep_overlap: bool | None = _parallel(None, SWITCH, "another micro-batch hides all-to-all (default: if interleaved)")

    cp: int = _parallel(1, _RANKS, "split each sequence over N ranks")
    cp_scheme: str = _parallel("ulysses", choice("ulysses", "gather", allgather="gather"))
    ulysses_degree: int | None = _parallel(None, _RANKS, "Ulysses within N ranks, and gathered K and V across the rest")

    pp: int = _parallel(1, _RANKS, "split the layers over N pipeline stages")
    pp_schedule: str = _parallel("1f1b", choice("1f1b", "gpipe", "interleaved", interleaved_1f1b="interleaved"))
    pp_split: tuple[int, ...] = _parallel((), _LAYERS, "the first layer of each stage after the first (default: even)")
    pp_chunks: int | None = _parallel(None, _RANKS, "stages on each rank of an interleaved pipeline (default 2)")
    pp_micro_batches: int | None = _parallel(None, _RANKS, "micro-batches between flushes (default: the whole step's)")
    pp_buffers: str = _parallel("all", choice("all", "in-flight"), "the micro-batches that have receive buffers")

    device_map: int = _parallel(1, count(64), "spread each rank's layers over N devices, as device_map=auto does")

    @property
    def weight_dtype(self) -> str:
        """The dtype in which the weights are stored."""
        return "float32" if self.precision == "mixed" else self.dtype

    @property
    def reduced_in(self) -> str:
        """The dtype in which the ranks sum their gradients."""
        return self.reduce_dtype or (self.dtype if self.precision == "pure" else "float32")

    @property
    def expert_shards(self) -> int:
        """Over how many ranks FSDP shards a rank's experts. By default, those of the FSDP and TP ranks that EP left."""
        if self.ep == 1:
            return self.fsdp
        return self.expert_fsdp or math.lcm(self.fsdp * self.tp, self.ep) // self.ep

    @property
    def ranks(self) -> int:
        dense = self.tp * math.lcm(self.fsdp, self.cp)
        return self.world_size or self.pp * math.lcm(dense, self.ep * self.expert_shards)

    @property
    def dp(self) -> int:
        """How many ranks of a stage have batches of their own."""
        return self.ranks // (self.pp * self.tp * self.cp)

    @property
    def replicas(self) -> int:
        """How many ranks hold the same shard of a dense weight."""
        return self.dp * self.cp // self.fsdp

    @property
    def expert_replicas(self) -> int:
        return self.replicas if self.ep == 1 else self.ranks // (self.pp * self.ep * self.expert_shards)

    @property
    def overlaps_dispatch(self) -> bool:
        """Megatron pairs a forward with a backward to hide all-to-all, in a pipeline only if that interleaves."""
        return self.chunks > 1 if self.ep_overlap is None else self.ep_overlap

    @property
    def head_groups(self) -> int:
        """Into how many groups context parallelism splits the heads. It gathers K and V across the rest of `cp`."""
        return 1 if self.cp == 1 or self.cp_scheme == "gather" else self.ulysses_degree or self.cp

    @property
    def chunks(self) -> int:
        """How many of the pipeline's stages each rank runs."""
        return 1 if self.pp == 1 else self.pp_chunks or (2 if self.pp_schedule == "interleaved" else 1)

    @property
    def defers_reduction(self) -> bool:
        """Whether FSDP reduces gradients only after the last micro-batch, as torch's pipeline stages make it."""
        return self.pp > 1 if self.grad_sync is None else self.grad_sync == "last"

    @property
    def stays_gathered(self) -> bool:
        """Whether FSDP keeps the weights gathered from one micro-batch's backward to the next one's forward."""
        return self.pp > 1 if self.reshard_after_backward is None else not self.reshard_after_backward

    @property
    def process_groups(self) -> int:
        """How many communication groups a rank is in, the one of all ranks included."""
        sizes = [self.fsdp, self.replicas, self.tp, self.cp, self.pp]
        sizes += [self.ep, self.expert_shards, self.expert_replicas] if self.ep > 1 else []
        subgroups = [size for size in sizes if 1 < size < self.ranks]
        return 0 if self.ranks == 1 else 1 + len(subgroups)

    def check_degrees(self) -> None:
        """Raise LayoutError unless the degrees divide the ranks. Each axis checks what depends on the model."""
        if self.ranks > MOST_RANKS:
            raise LayoutError(f"the degrees need {self.ranks:,} ranks, and at most {MOST_RANKS:,} are priced")
        for name in ("fsdp", "tp", "ep", "pp") if self.zero else ():
            if getattr(self, name) > 1 and not (self.zero == 1 and name in ("tp", "pp")):
                hint = ": --zero 1 is" if name in ("tp", "pp") else ""
                raise LayoutError(f"--zero {self.zero} is not priced with --{name}{hint}")
        for name in ("fsdp", "zero", *AXIS_NAMES) if self.device_map > 1 else ():
            if getattr(self, name) != getattr(Layout, name):
                raise LayoutError(f"--device-map is not priced with --{name}")
        must_divide("--pp", self.pp, "--world-size", self.ranks)
        stage = self.ranks // self.pp
        of_stage = "--world-size" if self.pp == 1 else "the ranks of a pipeline stage"
        must_divide("--tp", self.tp, of_stage, stage)
        beside_tp = of_stage if self.tp == 1 else f"{of_stage} over --tp"
        must_divide("--cp", self.cp, beside_tp, stage // self.tp)
        must_divide("--fsdp", self.fsdp, beside_tp, stage // self.tp)
        must_divide("--ep", self.ep, of_stage, stage)
        if self.ep > 1:
            must_divide("--expert-fsdp", self.expert_shards, f"{of_stage} over --ep", stage // self.ep)
        must_divide("--ulysses-degree", self.head_groups, "--cp", self.cp)
        if self.chunks > 1 and self.pp_schedule != "interleaved":
            raise LayoutError(f"--pp-chunks {self.chunks} needs --pp-schedule interleaved")
        stages = self.pp * self.chunks
        if self.pp > 1 and self.pp_split and len(self.pp_split) != stages - 1:
            raise LayoutError(
                f"--pp-split must list the first layer of {stages - 1} stages, all but the first of {stages}, "
                f"and it lists {len(self.pp_split)}"
            )

    def stage_layers(self, depth: int) -> list[range]:
        """The layers of each stage. Stage `i` runs on the ranks `i % pp`. An even cut gives the first ones more."""
        stages = self.pp * self.chunks
        if self.pp == 1:
            return [range(depth)]
        if stages > depth:
            raise LayoutError(f"--pp {self.pp} makes {stages} stages, which is more than the model's {depth} layers")
        each, extra = divmod(depth, stages)
        starts = [0, *(self.pp_split or (each * stage + min(stage, extra) for stage in range(1, stages))), depth]
        layers = [range(start, stop) for start, stop in itertools.pairwise(starts)]
        if not all(layers):
            raise LayoutError(f"--pp-split must rise, from 1 to at most the model's last layer, {depth - 1}")
        return layers


def must_divide(flag: str, degree: int, what: str, total: int) -> None:
    if total % degree:
        raise LayoutError(f"{flag} {degree} does not divide {what}, {total}")
