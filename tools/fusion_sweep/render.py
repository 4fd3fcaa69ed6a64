"""Results as lines for the terminal, and as the coverage page of the docs."""

from collections.abc import Sequence

from tools.fusion_sweep.compare import NOISE_RATIO, TOLERANCE
from tools.fusion_sweep.results import Result

_MARKS = {"wholly": "yes", "partly": "partly", "not": "no"}

_PAGE = """# Coverage

What `hp_modules.fuse` does to each model type of Transformers {version}. `python -m tools.fusion_sweep --write-docs`
generates this page, and its results file has the reason for each module that is left alone.

Each type is shrunk to a tiny fp32 model and run on the host, with its caps, scales and windows set so that they take
effect. It is right if the loss and every gradient are within {tolerance:g} of stock's, by relative norm, with and
without padding, and its greedy text is the same. A gradient that misses this bound is compared with a float64 run of
stock instead. If stock's own fp32 run misses the bound there, the fused one may be at most {ratio} times as far off.

A part counts as fused if the report says so and its operators ran. Of a vision-language type, only the language model
counts. Packed samples, marked here only by `position_ids`, stay apart, are refused, or mix as they do in stock.

{summary}

| Type | Norms | MLP or experts | Attention | Loss | Packed samples | Compared on | Result |
|---|---|---|---|---|---|---|---|
{rows}

Not checked, because the tiny stock model does not build or take a step: {unchecked}.
"""


def line(result: Result) -> str:
    parts = " ".join(f"{name}={part.fused}" for name, part in result.parts.items())
    inputs = f"[{_compared_on(result)}]" if result.builds else ""
    return " ".join(filter(None, (f"{result.model_type:<28}{result.outcome:<13}", parts, inputs, result.detail[:300])))


def summary(results: Sequence[Result]) -> str:
    kinds = {
        "causal": [result for result in results if result.causal],
        "vision-language": [result for result in results if result.vision_language],
    }
    lines = []
    for kind, members in kinds.items():
        right = [result for result in members if result.outcome == "right"]
        lines.append(
            f"Of {len(members)} {kind} types, {sum(result.builds for result in members)} build and {len(right)} are "
            f"right. Of those, {sum(bool(result.fused_parts) for result in right)} get some fusion, and "
            f"{sum('loss' in result.fused_parts for result in right)} get the fused loss."
        )
    lines.append(f"Types compared with images: {sum(result.images and result.builds for result in results)}.")
    if failed := [result.model_type for result in results if result.failed]:
        lines.append(f"WRONG or CRASHED: {', '.join(failed)}.")
    return "\n".join(lines)


def page(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        if result.builds:
            marks = [_MARKS[part.fused] for part in result.parts.values()] or [""] * 4
            cells = [f"`{result.model_type}`", *marks, result.packing, _compared_on(result), result.outcome]
            rows.append(f"| {' | '.join(cells)} |")
    return _PAGE.format(
        version=results[0].transformers,
        tolerance=TOLERANCE,
        ratio=NOISE_RATIO,
        summary=summary(results),
        rows="\n".join(rows),
        unchecked=", ".join(f"`{result.model_type}`" for result in results if not result.builds) or "none",
    )


def _compared_on(result: Result) -> str:
    inputs = "images and text" if result.images else "text only" if result.vision_language else "text"
    return inputs if result.text_compared else f"{inputs}, no generation"
