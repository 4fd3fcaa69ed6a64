"""The ways in which Transformers' `Trainer` spreads a job over its ranks."""

from typing import NamedTuple

from hp_census._inputs.devices import Device
from hp_census._inputs.job import Job
from hp_census._write.writer import Settings


class Sharding(NamedTuple):
    """With neither ZeRO nor FSDP, it is DDP."""

    zero: int
    is_fsdp: bool
    reshards: bool
    offload: tuple[str, ...]

    def __str__(self) -> str:
        if self.is_fsdp:
            return "FSDP2" if self.reshards else "FSDP2 without resharding"
        return f"ZeRO-{self.zero}" if self.zero else "DDP"

    def runs_on(self, device: Device) -> bool:
        """accelerate turns DeepSpeed and FSDP on only among accelerators."""
        return device.type != "cpu" or not (self.zero or self.is_fsdp)

    @classmethod
    def of(cls, job: Job, settings: Settings) -> "Sharding":
        """The job's own, as far as the settings do not change it."""
        is_fsdp = job.trainer is not None and job.trainer.shards_over_all and not settings.get("zero")
        is_fsdp = settings["fsdp"] > 1 if "fsdp" in settings else is_fsdp
        reshards = settings.get("reshard_after_forward", job.reshard_after_forward) or not is_fsdp
        return cls(
            0 if is_fsdp else settings.get("zero", job.zero), is_fsdp, reshards, settings.get("offload", job.offload)
        )
