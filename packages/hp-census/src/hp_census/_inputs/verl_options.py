"""What a verl job asks of its head and of its passes without gradients."""

from typing import NamedTuple


class VerlOptions(NamedTuple):
    """The defaults are those of a plain update."""

    has_fused_kernels: bool = False  # The head then builds the logits of 512 tokens at a time.
    has_temperature: bool = False  # At any temperature but 1, the logits are divided into a copy.
    trains_entropy: bool = False
    entropy_chunk: int | None = None  # The tokens whose entropy is computed at once.
    recomputes_entropy: bool = False
    is_compiled: bool = False  # On a GPU, torch.compile leaves the entropy no temporaries.
    # A rank's tokens in a pass that scores the completions: the old policy's, with the entropy, and the reference's.
    old_policy_tokens: int = 0
    reference_tokens: int = 0
