"""Results as lines for the terminal, and as the coverage page of the docs."""

from collections.abc import Mapping, Sequence

from tools.fusion_sweep.compare import NOISE_RATIO, TOLERANCE
from tools.fusion_sweep.coverage import PARTS
from tools.fusion_sweep.price import TOKENS
from tools.fusion_sweep.results import Price, Result, Step

_MARKS = {"wholly": "yes", "partly": "partly", "not": "no"}
_GAPS = 15
_UNPRICED = {
    "does not build": "Transformers cannot build the default config",
    "refused": "the stock model fails on that config, branches on its weights, or is no causal one to the census",
    "REFUSED IF FUSED": "the census refuses the fused model",
    "too slow": "the census takes longer than the sweep allows",
}

_PAGE = """# Coverage

What `hp_modules.fuse` does to each model type of Transformers {version}, and what that is worth.

{summary}

## Where most is left

These fused steps spend the least of their time in matrix products and attention kernels.

| Type | In products | Step | Saved | Saves the most |
|---|--:|--:|--:|---|
{gaps}

## Every type

| Column | Meaning |
|---|---|
| Norms to Loss | `yes` if the report lists every such module as replaced, and our operators did the main work. `partly` if that holds of only some, or if only a lesser part is fused, as RoPE is around eager attention. A dash if the model has none. Recurrent layers are delta nets, state-space layers and linear attention |
| Step, Saved | The modelled time of a forward and a backward, and the bytes saved between them: fused over stock |
| In products | The share of the fused step that matrix products and attention kernels take. Most of the rest only moves memory. Products that stock wastes count too, so read it beside Saved |
| Fused | That step and those bytes themselves |
| Packed samples | Marked only by `position_ids`, they stay apart, are refused, or mix as they do in stock |

| Type | Norms | MLP or experts | Attention | Recurrent | Loss | Step | Saved | In products | Fused | Packed samples | Compared on | Result |
|---|---|---|---|---|---|--:|--:|--:|--:|---|---|---|
{rows}

Not checked, because the tiny stock model does not build or take a step: {unchecked}.

{unpriced}

## Method

Each type is shrunk to a tiny fp32 model and run on the host, with its caps, scales and windows set so that they take
effect. It is right if the loss and every gradient are within {tolerance:g} of stock's, by relative norm, with and
without padding, and its greedy text is the same. A gradient that misses this bound is compared with a float64 run of
stock instead. If stock's own fp32 run misses the bound there, the fused one may be at most {ratio} times as far off.
Of a vision-language type, only the language model counts.

The figures are modelled by [the census](census.md), and none was measured on a device. They are for the type's default
config, which is not always a released model's, in bf16 on one 910B3 whatever its memory, with no checkpointing. A step
has {tokens:,} tokens, or fewer for a model without RoPE that takes no more. Stock has no vendor patches. For one type:

```sh
hp-census TYPE --seq-len {tokens} --precision pure --optimizer none --compare
```

`python -m tools.fusion_sweep --write-docs` generates this page. Its results file has the reason for each module that is
left alone, and for each type that is not priced. Name types to redo only those; the others keep their results.
"""  # noqa: E501


def line(record: Result | Price) -> str:
    if isinstance(record, Price):
        step, saved, products, fused = _figures(record)
        words = [f"step={step} saved={saved} in products={products} [{fused}]"] if record.outcome == "priced" else []
    else:
        words = [f"{name}={part.fused}" for name, part in record.parts.items()]
        words += [f"[{_compared_on(record)}]"] if record.builds else []
    return " ".join(filter(None, (f"{record.model_type:<28}{record.outcome:<14}", *words, record.detail[:300])))


def summary(results: Sequence[Result], prices: Sequence[Price] = ()) -> str:
    kinds = {
        "causal": [result for result in results if result.causal],
        "vision-language": [result for result in results if result.vision_language],
    }
    lines = []
    for kind, members in kinds.items() if results else ():
        right = [result for result in members if result.outcome == "right"]
        lines.append(
            f"Of {len(members)} {kind} types, {sum(result.builds for result in members)} build and {len(right)} are "
            f"right. Of those, {sum(bool(result.fused_parts) for result in right)} get some fusion, and "
            f"{sum('loss' in result.fused_parts for result in right)} get the fused loss."
        )
    if results:
        lines.append(f"Types compared with images: {sum(result.images and result.builds for result in results)}.")
    if prices:
        lines.append(
            f"Of {len(prices)} types, {sum(price.builds for price in prices)} build from their default config, and "
            f"{sum(price.outcome == 'priced' for price in prices)} of those are priced."
        )
    records: list[Result | Price] = [*results, *prices]
    if failed := [f"{record.model_type} ({record.outcome})" for record in records if record.failed]:
        lines.append(f"Failed: {', '.join(failed)}.")
    return "\n".join(lines)


def page(results: Sequence[Result], prices: Mapping[str, Price]) -> str:
    """`prices` has an entry for each type that builds."""
    checked = [result for result in results if result.builds]
    shown = [prices[result.model_type] for result in checked]
    rows = []
    for result, price in zip(checked, shown, strict=True):
        marks = [_MARKS[result.parts[name].fused] if name in result.parts else "-" for name in PARTS]
        rows.append(_row(price, *marks, *_figures(price), result.packing, _compared_on(result), result.outcome))
    unpriced = {why: [price for price in shown if price.outcome == outcome] for outcome, why in _UNPRICED.items()}
    return _PAGE.format(
        version=results[0].transformers,
        tolerance=TOLERANCE,
        ratio=NOISE_RATIO,
        tokens=TOKENS,
        summary=summary(results, shown),
        gaps="\n".join(_gaps(shown)),
        rows="\n".join(rows),
        unchecked=_names([result for result in results if not result.builds]) or "none",
        unpriced="\n\n".join(f"Not priced, because {why}: {_names(each)}." for why, each in unpriced.items() if each),
    )


def _gaps(prices: Sequence[Price]) -> list[str]:
    """Short steps are left out, because the host's launches decide their time."""
    ranked = []
    for price in prices:
        if price.fused and price.tokens == TOKENS and (share := _in_products(price.fused)) is not None:
            step, saved, products, _ = _figures(price)
            kind, held = max(price.fused.saved_most.items(), key=lambda entry: entry[1])
            ranked.append(
                (share, _row(price, products, step, saved, f"`{kind}`, {held / price.fused.saved_bytes:.0%}"))
            )
    return [row for _, row in sorted(ranked)[:_GAPS]]


def _in_products(step: Step) -> float | None:
    return None if step.product_seconds is None or not step.seconds else step.product_seconds / step.seconds


def _figures(price: Price) -> tuple[str, str, str, str]:
    stock, fused = price.stock, price.fused
    if stock is None or fused is None:
        return "", "", "", "not priced"
    saved, size = f"{fused.saved_bytes / stock.saved_bytes:.2f}", f"{_rounded(fused.saved_bytes / 2**30)} GiB"
    size += "" if price.tokens == TOKENS else f" at {price.tokens:,}"
    if not fused.seconds:
        return "no time", saved, "", size
    step = f"{fused.seconds / stock.seconds:.2f}" if stock.seconds else "no time"
    return step, saved, f"{_in_products(fused):.0%}", f"{_rounded(fused.seconds)} s, {size}"


def _rounded(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def _row(price: Price, *cells: str) -> str:
    return f"| `{price.model_type}` | {' | '.join(cells)} |"


def _names(records: Sequence[Result | Price]) -> str:
    return ", ".join(f"`{record.model_type}`" for record in records)


def _compared_on(result: Result) -> str:
    inputs = "images and text" if result.images else "text only" if result.vision_language else "text"
    return inputs if result.text_compared else f"{inputs}, no generation"
