"""Taking apart and joining texts such as "ascendc,rms_norm=torch", once hp-ops has checked them."""

OTHERS = ""  # The key of the name that stands alone.


def entries(text: str) -> dict[str, str]:
    """The back end that the text names for each operator."""
    parts = (entry.rpartition("=") for entry in text.split(",") if entry.strip())
    return {operator.strip(): backend.strip() for operator, _, backend in parts}


def as_text(named: dict[str, str]) -> str:
    parts = [f"{operator}={backend}" if operator else backend for operator, backend in sorted(named.items())]
    return ",".join(part for part in parts if part != "auto") or "auto"


def overlaid(text: str, changes: str) -> str:
    """`text` with the entries of `changes` in place of its own. A back end that stands alone replaces them all."""
    named = entries(changes)
    if named.pop(OTHERS, "auto") != "auto":
        return changes
    return as_text(entries(text) | named)
