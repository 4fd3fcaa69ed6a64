"""How a job is spread over its ranks, and in which precision. Every degree is checked here."""

import itertools
import math
from dataclasses import dataclass

from hp_census._errors import LayoutError

MOST_RANKS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The fields are flags of `hp-census`. None stands for a default that follows from the other fields.

    The mesh is HyperParallel's: from the outermost axis inwards, pipeline, data, context and tensor parallelism.
    FSDP shards over the data and context axes together. Expert parallelism adds no ranks: it regroups a stage's.
    """

    dtype: str = "bfloat16"
    precision: str = "pure"
    reduce_dtype: str | None = None
    fp32_frozen: bool = True

    world_size: int | None = None
    fsdp: int = 1
    fsdp_units: tuple[str, ...] = ()
    reshard_after_forward: bool = True
    reshard_after_backward: bool | None = None
    grad_sync: str | None = None
    prefetch: int = 1
    comm_fusion: bool = True
    zero: int = 0

    tp: int = 1
    sequence_parallel: bool = False
    loss_parallel: bool = False

    ep: int = 1
    expert_fsdp: int | None = None
    ep_imbalance: float = 1.0

    cp: int = 1
    cp_scheme: str = "ulysses"
    ulysses_degree: int | None = None

    pp: int = 1
    pp_schedule: str = "1f1b"
    pp_split: tuple[int, ...] = ()
    pp_chunks: int | None = None
    pp_buffers: str = "all"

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
        return (self.ranks > 1) + sum(1 < size < self.ranks for size in sizes)

    def check_degrees(self) -> None:
        """Raise LayoutError unless the degrees divide the ranks. The set-up checks what depends on the model."""
        if self.ranks > MOST_RANKS:
            raise LayoutError(f"the degrees need {self.ranks:,} ranks, and at most {MOST_RANKS:,} are priced")
        for name in ("fsdp", "tp", "ep", "pp") if self.zero else ():
            if getattr(self, name) > 1:
                raise LayoutError(f"--zero shards over all of --world-size, and is not priced with --{name}")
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
