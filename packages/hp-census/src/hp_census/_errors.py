"""The errors of a census. Callers tell them apart by class."""


class CensusError(ValueError):
    """The input is wrong, or the job cannot be priced. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class BuildError(CensusError):
    """Transformers itself cannot load this config or build this model."""


class LayoutError(CensusError):
    """The ranks, the model or the batch cannot be split as the degrees ask."""


class UnknownValuesError(CensusError):
    """The model needs the contents of a tensor, and the trace does not have them."""

    def __init__(self, message: str = "it reads a tensor's values into Python") -> None:
        super().__init__(message)


class UnknownCostError(CensusError):
    """A step's launches cannot all be counted. Its memory can still be priced."""


def describe(error: BaseException, limit: int = 300) -> str:
    """Shorten another library's error to fit into a message of one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}".removesuffix(": ")
