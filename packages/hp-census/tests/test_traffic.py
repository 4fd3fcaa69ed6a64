"""What tensor, expert and pipeline parallelism send and save, and the MFU that they leave."""

import dataclasses
import functools
import random
import statistics

import pytest
from census_support import SMALL_MODELS, small_census

from hp_census import CensusError
from hp_census._cost.links import collective_seconds
from hp_census._inputs.speeds import SPEEDS
from hp_census._setup.axes import Ranks
from hp_census._setup.axes.expert import Routing

TOKENS, WIDTH = 64, SMALL_MODELS["llama"]["hidden_size"]
HIDDEN = TOKENS * WIDTH * 4  # The bytes of one layer's input.
SEQUENCE_PARALLEL = {"seq_len": TOKENS, "tp": 2, "sequence_parallel": True, "loss_parallel": True}
SLOW_LINKS = {"launch_us": 0, "wait_us": 0, "collective_us": 0, "latency_us": 0, "fp32_tflops": 0.002}


@functools.cache
def for_one_layer(**options):
    """What a third layer adds to the saved bytes and to each kind of collective, in layers' inputs."""
    two, three = (small_census("llama", {"num_hidden_layers": n}, **SEQUENCE_PARALLEL | options) for n in (2, 3))
    before, after = two.cost["collective_bytes"], three.cost["collective_bytes"]
    added = {kind: (after[kind] - before[kind]) / HIDDEN for kind in after if after[kind] != before[kind]}
    return (three.saved_bytes - two.saved_bytes) / HIDDEN, added


@pytest.mark.parametrize(
    ("options", "gathers"),
    [
        ({"regather": False}, 4),
        ({}, 6),
        pytest.param({"lora": 4}, 4, marks=pytest.mark.exhaustive),  # Frozen weights need no input in the backward.
    ],
    ids=str,
)
def test_a_block_has_one_collective_at_each_end_in_each_pass(options, gathers):
    # The adapters of the two row-wise layers exchange their narrow results too.
    narrow = 2 * options.get("lora", 0) / WIDTH
    assert for_one_layer(**options)[1] == {"all_gather": gathers + narrow, "reduce_scatter": 4 + narrow}


def test_without_sequence_parallelism_each_column_wise_layer_reduces_its_input_s_gradient():
    # The two blocks' outputs in the forward, and the inputs of q, k, v, gate and up in the backward.
    assert for_one_layer(sequence_parallel=False)[1] == {"all_reduce": 2 + 5}


def test_under_autocast_a_block_exchanges_half_precision_tokens():
    assert for_one_layer(precision="mixed", dtype="bfloat16")[1] == {"all_gather": 6 / 2, "reduce_scatter": 4 / 2}


@pytest.mark.exhaustive
def test_a_shared_expert_gets_its_tokens_flattened():
    split, whole = (small_census("qwen3_next", seq_len=32, tp=2, sequence_parallel=is_on) for is_on in (True, False))
    assert split.saved_bytes < whole.saved_bytes


def test_a_block_that_gathers_again_saves_only_its_own_tokens():
    assert for_one_layer(regather=False)[0] - for_one_layer()[0] == 2 * (1 - 1 / 2)


@pytest.fixture(scope="module")
def flops_of_a_token():
    @functools.cache
    def priced(**options):
        cost = small_census("qwen3_moe", {"num_hidden_layers": 2}, seq_len=32, device="910b3", **options).cost
        return cost["mfu"] / cost["tokens_per_second"]

    return priced


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2},
        {"ep": 2, "ep_imbalance": 2, "batch_size": 2},
        {"cp": 2, "cp_scheme": "gather", "pp": 2, "recompute": "full"},
        pytest.param({"dense_mask": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_mfu_counts_the_same_flops_for_a_token_in_any_layout(flops_of_a_token, options):
    assert flops_of_a_token(**options) == pytest.approx(flops_of_a_token(), rel=1e-3)


def test_mfu_leaves_out_the_optimizer_s_matmuls():
    costs = (
        small_census("llama", {"num_hidden_layers": 1}, seq_len=8, optimizer=name).cost for name in ("muon", "sgd")
    )
    muon, sgd = (cost["mfu"] / cost["tokens_per_second"] for cost in costs)
    assert muon == pytest.approx(sgd)


@pytest.mark.parametrize(
    ("routing", "nodes"), [(Routing(8), 8), (Routing(8, 8, 4), 8), (Routing(8, 8, 4), 32), (Routing(2), 2)]
)
def test_the_nodes_that_a_token_reaches_against_a_drawn_routing(routing, nodes):
    draw, experts = random.Random(0), 256

    def reached():
        groups = draw.sample(range(routing.groups), routing.top_groups)
        allowed = [each for each in range(experts) if each * routing.groups // experts in groups]
        return len({each * nodes // experts for each in draw.sample(allowed, routing.top_k)})

    assert routing.nodes_reached(nodes) == pytest.approx(statistics.mean(reached() for _ in range(1000)), rel=0.03)


def test_a_token_crosses_the_network_once_for_a_node():
    def seconds(**options):
        options |= {"ep": 4, "node_size": 2, "speed": SLOW_LINKS | {"network_gbps": 0.01}}
        return small_census("qwen3_moe", {"num_hidden_layers": 1}, seq_len=32, **options).cost["seconds"]

    # A token's two routes reach 1.5 of the two nodes.
    assert seconds()["expert_parallel"] == pytest.approx(0.75 * seconds(ep_by_node=False)["expert_parallel"])


def test_an_interleaved_pipeline_hides_all_to_all_except_while_it_fills_and_drains():
    def seconds(**options):
        options |= {"ep": 2, "pp": 2, "pp_schedule": "interleaved", "speed": SLOW_LINKS | {"overlap": 1}}
        return small_census("qwen3_moe", {"num_hidden_layers": 4}, seq_len=16, **options).cost["seconds"]

    short, long = (seconds(global_batch=size)["expert_parallel"] for size in (16, 64))
    assert 0 < short == pytest.approx(long)
    assert long < seconds(global_batch=64, ep_overlap=False)["expert_parallel"] / 4


@pytest.mark.parametrize(
    ("group", "seconds"), [(Ranks(8, 1), 7 / 8 / 450), (Ranks(16, 1), 15 / 16 / 400), (Ranks(4, 8), 3 / 4 / 50)]
)
def test_a_gather_behind_a_switch_runs_at_the_pace_of_the_slower_links(group, seconds):
    speed = dataclasses.replace(SPEEDS["h100"], link_efficiency=1, latency_us=0)
    assert collective_seconds(speed, "all_gather", 1e9, group) == pytest.approx(seconds)


def test_a_step_of_several_flushes_has_the_buffers_of_one_and_the_bubbles_of_all():
    price = functools.partial(small_census, "llama", seq_len=64, pp=2, fsdp=2, pp_schedule="gpipe", optimizer="none")
    one, several, whole = price(global_batch=8), price(global_batch=32, pp_micro_batches=4), price(global_batch=32)
    assert [stage["micro_batches_alive"] for stage in several.stages] == [4, 4]
    # The later flushes begin with the sharded gradients of the earlier ones.
    assert several.peak_bytes == one.peak_bytes + one.gradient_bytes < whole.peak_bytes
    assert several.cost["collective_bytes"] == {kind: 4 * each for kind, each in one.cost["collective_bytes"].items()}
    assert (
        whole.cost["step_seconds"]
        < several.cost["step_seconds"]
        == pytest.approx(4 * one.cost["step_seconds"], rel=0.05)
    )
    with pytest.raises(CensusError, match="--pp-micro-batches 3 does not divide a rank's micro-batches, 16"):
        price(global_batch=32, pp_micro_batches=3)
