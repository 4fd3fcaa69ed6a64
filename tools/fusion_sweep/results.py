"""One model type's result, and the JSON-lines file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Outcome = Literal["did not build", "stock failed", "right", "WRONG", "CRASHED"]


@dataclass
class Coverage:
    fused: Literal["wholly", "partly", "not"]
    reasons: list[str]  # Why modules were left alone.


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
    parts: dict[str, Coverage] = field(default_factory=dict)  # By "norms", "mlp", "attention" and "loss".
    notes: list[str] = field(default_factory=list)
    cpu_seconds: float = 0.0

    @property
    def builds(self) -> bool:
        return self.outcome not in ("did not build", "stock failed")

    @property
    def failed(self) -> bool:
        return self.outcome in ("WRONG", "CRASHED")

    @property
    def fused_parts(self) -> list[str]:
        return [name for name, part in self.parts.items() if part.fused != "not"]


def append(path: Path, result: Result) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(asdict(result)), file=file)


def read(path: Path) -> list[Result]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return [Result(**row | {"parts": {name: Coverage(**part) for name, part in row["parts"].items()}}) for row in rows]
