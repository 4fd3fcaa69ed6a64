"""The census of one model type at its real size, stock and fused."""

import time
from typing import Any

import torch
import transformers

import hp_census
from tools.fusion_sweep.attempts import OutOfTime, describe, time_limit
from tools.fusion_sweep.models import CAUSAL, model_class
from tools.fusion_sweep.results import Price, Step

TOKENS, DEVICE = 8192, "910b3"
_LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def price(model_type: str, *, seconds: float = 60) -> Price:
    """`seconds` limits the CPU time. Before each stage, the outcome is set to what an error in that stage means."""
    result = Price(model_type, transformers.__version__, model_type in CAUSAL)
    start = time.process_time()
    try:
        with time_limit(seconds):
            config = transformers.AutoConfig.for_model(model_type)
            result.tokens = _tokens(config.get_text_config())
            try:
                result.outcome = "refused"
                result.stock = _step(model_type, result.tokens, "none")
            except hp_census.CensusError:
                result.outcome = "does not build"
                with torch.device("meta"):
                    model_class(model_type)(config)
                result.outcome = "refused"
                raise
            result.outcome = "REFUSED IF FUSED"
            result.fused = _step(model_type, result.tokens, "fused")
            result.outcome = "priced"
    except OutOfTime as error:
        result.outcome, result.detail = "too slow", str(error)
    except Exception as error:
        result.detail = describe(error)
    result.cpu_seconds = round(time.process_time() - start, 1)
    return result


def _tokens(config: Any) -> int:
    """RoPE takes any length, whatever the config says that the model was trained on."""
    if getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None):
        return TOKENS
    limits = [getattr(config, name, None) for name in _LENGTHS]
    return min([TOKENS, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def _step(model_type: str, tokens: int, plan: str) -> Step:
    report = hp_census.census(
        model_type, seq_len=tokens, device=DEVICE, plan=plan, precision="pure", optimizer="none", remedy=False
    )
    saved = dict(list(report.saved_by_kind.items())[:3])
    if report.cost is None:
        return Step(report.saved_bytes, saved)
    parts = report.cost["seconds"]
    return Step(report.saved_bytes, saved, report.cost["step_seconds"], parts["matmul"] + parts["attention"])
