"""The command that records a release of Transformers."""

import json

import pytest
import transformers
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from hp_modules._recognition import versions
from tools import record_release

ARGUMENTS = ["--only", "deepseek_v32"]


@pytest.fixture
def record(tmp_path, monkeypatch):
    """An empty file in place of the package's."""
    path = tmp_path / "tested_code.json"
    path.write_text("{}")
    monkeypatch.setattr(versions, "TESTED_CODE", path)
    monkeypatch.setattr(record_release, "TOP_KS", (4,))
    return path


def test_a_release_that_passes_is_recorded(record):
    assert record_release.main(ARGUMENTS) == 0
    parts = json.loads(record.read_text())
    assert [*parts] == [f"SparseAttention.indexed.{part}" for part in ("attention", "block", "decoder", "indexer")]
    assert all([*digests.values()] == [[transformers.__version__]] for digests in parts.values())


def test_a_release_that_selects_other_keys_is_not(record, monkeypatch, capsys):
    def select_topk_indices(scores, budget):
        best, indices = scores.topk(budget)
        return indices.masked_fill(best < best[..., 1:2], -1).masked_fill(best.isinf(), -1)

    monkeypatch.setattr(modeling_deepseek_v32, "select_topk_indices", select_topk_indices)
    assert record_release.main(ARGUMENTS) == 1
    assert "the indexers select other keys" in capsys.readouterr().out
    assert record.read_text() == "{}"
