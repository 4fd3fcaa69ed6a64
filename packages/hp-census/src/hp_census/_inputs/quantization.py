"""How a quantized base is stored and trained, beyond the method that --quantize names."""

from typing import NamedTuple

BITSANDBYTES = ("nf4", "fp4", "int8")
METHODS = (*BITSANDBYTES, "awq", "gptq")


class Quantization(NamedTuple):
    """A trainer's file or a checkpoint's config gives these."""

    bits: int = 4  # Of AWQ and GPTQ.
    group_size: int = 128  # The inputs that share one of their scales. At -1, all do.
    skipped: tuple[str, ...] = ()  # Patterns of the modules that stay as they are.
    skips_head: bool = True  # bitsandbytes quantizes the head too if it is given patterns that leave it out.
    compute_dtype: str | None = None  # That of a 4-bit layer's product, where it is not the job's.
    has_float_storage: bool = True  # Only then can FSDP and ZeRO-3 shard the packed weights.
    half_adapters: bool = False  # Whether the trainer narrows the adapters that PEFT has widened.
    is_reentrant: bool = False  # Only such a checkpoint drops the inputs that 8-bit layers keep past the hooks.
