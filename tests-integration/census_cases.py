"""Starts real gloo ranks, and holds the census to what they measured."""

import json
import os
import subprocess
import sys
import time

import census_ranks
import census_support
import pytest

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768}  # so that the weights matter
WIDE_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 8}
MIXED, MASTER = ({"precision": precision, "dtype": "bfloat16"} for precision in ("mixed", "master"))


def case(model_type, changes=None, **options):
    return {"model_type": model_type, "changes": changes or {}, **options}


def run_ranks(count, cases, folder):
    """Each rank's figures, by the name of the case."""
    path = os.pathsep.join(filter(None, [os.path.dirname(census_support.__file__), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command, arguments = [sys.executable, census_ranks.__file__], [str(count), folder, json.dumps(cases)]
    ranks = [subprocess.Popen([*command, str(rank), *arguments], env=environment) for rank in range(count)]
    try:
        deadline = time.monotonic() + 900
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert codes == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    figures = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return {name: [each[name] for each in figures] for name in cases}


def assert_as_real(real, model_type, changes, **options):
    """Compares the memory of the first rank of each pipeline stage, and the traffic of the fullest."""
    options = {"seq_len": census_ranks.SEQ_LEN, "world_size": len(real), **options}
    report = census_support.small_census(model_type, changes, **options)
    firsts = real[:: len(real) // len(report.stages)]
    for key, tolerance in (("parameter_bytes", 0), ("peak_bytes", 0.03)):
        expected = pytest.approx([rank[key] for rank in firsts], rel=tolerance)
        assert [stage[key] for stage in report.stages] == expected
    fullest = max(report.stages, key=lambda stage: stage["peak_bytes"])["stage"]
    assert report.cost["collective_bytes"] == firsts[fullest]["collective_bytes"]
