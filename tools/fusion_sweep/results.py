"""A model type's check and its price, and the JSON-lines file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Outcome = Literal["did not build", "stock failed", "right", "WRONG", "CRASHED", "MISREPORTED"]
UNTRUE = "reported as replaced, but its work ran stock"


@dataclass
class Coverage:
    fused: Literal["wholly", "partly", "not"]
    reasons: list[str]  # Why modules run stock.


@dataclass
class Result:
    model_type: str
    transformers: str
    causal: bool
    vision_language: bool
    outcome: Outcome = "did not build"
    detail: str = ""  # The error, or the wrong tensors.
    images: bool = False  # Whether the batches held images.
    text_compared: bool = False
    packing: str = ""  # What becomes of packed samples.
    parts: dict[str, Coverage] = field(default_factory=dict)  # By the names in `coverage.PARTS`.
    notes: list[str] = field(default_factory=list)
    cpu_seconds: float = 0.0

    @property
    def builds(self) -> bool:
        return self.outcome not in ("did not build", "stock failed")

    @property
    def failed(self) -> bool:
        return self.outcome in ("WRONG", "CRASHED", "MISREPORTED")

    @property
    def fused_parts(self) -> list[str]:
        return [name for name, part in self.parts.items() if part.fused != "not"]


@dataclass
class Step:
    """A modelled forward and backward. It has no times if the census cannot count its launches."""

    saved_bytes: int
    saved_most: dict[str, int]  # The classes of module that save the most, and their bytes.
    seconds: float | None = None
    product_seconds: float | None = None  # In matrix products and attention kernels.


@dataclass
class Price:
    model_type: str
    transformers: str
    causal: bool
    outcome: Literal["does not build", "refused", "too slow", "REFUSED IF FUSED", "priced"] = "does not build"
    detail: str = ""  # The error.
    tokens: int = 0
    stock: Step | None = None
    fused: Step | None = None
    cpu_seconds: float = 0.0

    @property
    def builds(self) -> bool:
        return self.outcome != "does not build"

    @property
    def failed(self) -> bool:
        return self.outcome == "REFUSED IF FUSED"


def append(path: Path, record: Result | Price) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(asdict(record)), file=file)


def read(path: Path) -> list[Result | Price]:
    return [_record(json.loads(line)) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _record(row: dict[str, Any]) -> Result | Price:
    if "tokens" in row:
        row.update({side: row[side] and Step(**row[side]) for side in ("stock", "fused")})
        return Price(**row)
    row["parts"] = {name: Coverage(**part) for name, part in row["parts"].items()}
    return Result(**row)
