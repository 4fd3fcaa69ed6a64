class CensusError(ValueError):
    """The input is wrong, or the job cannot be priced. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def describe(error: BaseException, limit: int = 300) -> str:
    """Another library's error as part of one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}".removesuffix(": ")
