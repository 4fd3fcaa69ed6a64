"""Both kinds of CPU, whichever this one is."""

import pytest
import torch
from ops_support import INTERPRETING, SUITES, assert_matches_reference, draw_for, on_backend
from torch.profiler import profile

from hp_ops._conformance.compare import evaluate
from hp_ops._core import host_matmul

CASES = {
    "grouped_matmul": lambda draw: {"x": draw(9, 8), "weight": draw(2, 8, 4), "group_sizes": draw.exactly([4, 5])},
    "attention": lambda draw: {name: draw(1, 2, 9, 8) for name in ("query", "key", "value")},
}


@pytest.mark.skipif(not INTERPRETING, reason="about tensors on the host")
@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("operator", CASES)
def test_products_are_widened_only_where_half_precision_is_slow(operator, is_slow, monkeypatch):
    monkeypatch.setattr(host_matmul, "_SLOW_DTYPES", (torch.bfloat16,) if is_slow else ())
    arguments = CASES[operator](draw_for(torch.bfloat16))
    assert_matches_reference(SUITES[operator], "torch", arguments, torch.bfloat16)
    with profile(record_shapes=True) as profiler:
        evaluate(on_backend(SUITES[operator], "torch"), arguments)
    events = profiler.profiler.kineto_results.events()
    products = {event.dtypes()[0] for event in events if event.name().endswith(("mm", "mm_", "attention_for_cpu"))}
    assert products == {"float" if is_slow else "c10::BFloat16"}
