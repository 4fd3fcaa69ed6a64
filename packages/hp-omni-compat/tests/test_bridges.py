"""The back end `omni`. These run over the shim, and test_install.py runs them again over a strict stand-in."""

import functools
import sys

import pytest
import torch
from omni_support import as_tuple, assert_near, differentiate, is_floating, leaves_of, normal, saved_by
from torch._subclasses import FakeTensorMode

import hp_eager
import hp_ops
from hp_omni_compat import npu_sparse_attention_with_scalar_sink
from hp_omni_compat._backend import BACKEND
from hp_ops.backends import Chip
from hp_ops.simulation import simulate

pytestmark = pytest.mark.usefixtures("omni")
BF16, FP16 = torch.bfloat16, torch.float16
SINK = "sparse_attention_with_sink"


def aggregate(dtype=BF16, length=5, batch=2, width=385, window=3, masked=True):
    hidden = normal(batch, length, width, dtype=dtype).transpose(0, 1)
    mask = (torch.arange(length * batch) % 3 > 0).view(length, batch).T if masked else None
    return {"input_tensor": hidden, "weight": normal(width, window, dtype=dtype).T, "mask": mask}


def pre(dtype=BF16, tokens=(2, 3), n=4, width=512, scaled=True):
    m = n * (n + 2)
    return {
        "x": normal(*tokens, width, n, dtype=dtype).mT,
        "phi": normal(m, n * width, dtype=dtype, scale=0.02),
        "alpha": torch.tensor([0.5, 1.0, 2.0]),
        "bias": normal(m),
        "gamma": normal(n, width) if scaled else None,
        "norm_eps": 0.1,
        "hc_eps": 0.05,
    }


def sinkhorn(dtype=torch.float32, tokens=(2, 3), n=4, iters=3):
    return {"logits": normal(*tokens, n, n, dtype=dtype, scale=2).mT, "iters": iters, "eps": 0.01}


def post(dtype=BF16, tokens=(2, 3), n=4, width=384):
    return {
        "x": normal(*tokens, width, dtype=dtype),
        "residual": normal(*tokens, 2 * n * width, dtype=dtype)[..., ::2],
        "h_post": normal(*tokens, n, dtype=dtype),
        "h_res": normal(*tokens, n, n).triu().mT,  # far from symmetric
        "num_stream": n,
    }


def sink(dtype=BF16, heads=2, length=4, keys=9, listed=5, width=512, scale=512**-0.5):
    """Padding stands anywhere, keys repeat, and one query lists nothing."""
    indices = torch.randint(-3, keys, (2, length, listed))
    indices[0, 0] = -1
    return {
        "query": normal(2, heads, length, width, dtype=dtype),
        "key_value": normal(2, 1, keys, width, dtype=dtype),
        "sparse_indices": indices,
        "sinks": normal(heads),
        "scale": scale,
    }


MAKERS = {"aggregate_hidden": aggregate, "mhc_pre": pre, "sinkhorn": sinkhorn, "mhc_post": post, SINK: sink}
every_operator = pytest.mark.parametrize("name", MAKERS)


def on_omni(name):
    return functools.partial(getattr(hp_ops, name), backend="omni")


def assert_matches_reference(name, arguments, function=None):
    actual = differentiate(function or on_omni(name), arguments)
    tolerance = 1e-5 if next(iter(arguments.values())).dtype == torch.float32 else 1e-2
    assert_near(actual, differentiate(getattr(hp_eager, name), arguments, torch.float64), tolerance)
    for position, output in enumerate(as_tuple(getattr(hp_eager, name)(**arguments))):
        assert actual[position].dtype == output.dtype
    return actual


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in MAKERS],
        *[(name, {"dtype": FP16}) for name in MAKERS],
        ("aggregate_hidden", {"masked": False, "length": 1, "batch": 8}),
        ("mhc_pre", {"scaled": False, "tokens": (2, 1, 2), "n": 6}),
        ("mhc_pre", {"tokens": ()}),
        ("sinkhorn", {"tokens": (), "n": 8, "iters": 1}),
        ("sinkhorn", {"tokens": (2, 1, 2), "n": 6, "iters": 100}),
        ("mhc_post", {"tokens": (), "n": 8}),
        (SINK, {"keys": 2, "listed": 7}),
        (SINK, {"keys": 5, "listed": 5, "heads": 1, "length": 1}),
        (SINK, {"keys": 0}),
        (SINK, {"listed": 0}),
    ],
    ids=str,
)
def test_output_and_gradients_match_the_reference(name, options):
    assert_matches_reference(name, MAKERS[name](**options))


@every_operator
def test_inference_and_autocast_give_the_same_result(name):
    arguments = MAKERS[name]()
    expected = on_omni(name)(**leaves_of(arguments))
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", FP16)):
        with context:
            assert_near(on_omni(name)(**arguments), expected, 1e-6)


@every_operator
def test_a_second_backward_from_one_summed_output_agrees(name):
    arguments = MAKERS[name]()
    gradients = []
    for function, dtype in ((getattr(hp_eager, name), torch.float64), (on_omni(name), None)):
        leaves = leaves_of(arguments, dtype)
        loss = (
            as_tuple(function(**leaves))[0][..., 0].sum() if name != "sinkhorn" else function(**leaves)[0, 0, 0].sum()
        )
        wanted = [leaf for leaf in leaves.values() if is_floating(leaf)]
        gradients += [torch.autograd.grad(loss, wanted, retain_graph=True) for _ in range(2)]
    assert_near(gradients[2], gradients[0], 1e-2)
    assert_near(gradients[3], gradients[2], 0)


@every_operator
def test_it_compiles_as_one_graph(name):
    function = getattr(hp_ops, name)
    compiled = torch.compile(lambda **given: function(**given, backend="omni"), fullgraph=True, backend="aot_eager")
    assert_matches_reference(name, MAKERS[name](), compiled)


@every_operator
@pytest.mark.parametrize("installed", [True, False])
def test_fake_tensors_save_what_real_ones_do(name, installed, monkeypatch):
    def sizes(tensors):
        return [(tensor.shape, tensor.dtype, tensor.untyped_storage().nbytes()) for tensor in tensors]

    arguments = MAKERS[name]()
    expected = sizes(saved_by(on_omni(name), arguments))
    if not installed:
        monkeypatch.setitem(sys.modules, "omni_training_custom_ops", None)
    with simulate("910b3", dry_run=not installed), FakeTensorMode() as mode:
        fakes = {key: mode.from_tensor(value) if torch.is_tensor(value) else value for key, value in arguments.items()}
        assert sizes(saved_by(on_omni(name), fakes)) == expected
        leaves = leaves_of(fakes)
        sum(output.sum() for output in as_tuple(on_omni(name)(**leaves))).backward()
    assert all(leaf.grad.shape == leaf.shape for leaf in leaves.values() if is_floating(leaf))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        *[(name, {"dtype": torch.float32}, "float16 or bfloat16") for name in MAKERS if name != "sinkhorn"],
        *[(name, {"n": 5}, "n of 4 or 6 or 8, not 5") for name in ("mhc_pre", "sinkhorn", "mhc_post")],
        ("aggregate_hidden", {"window": 4}, "K of 3, not 4"),
        ("aggregate_hidden", {"batch": 9}, "B of 1 to 8, not 9"),
        ("aggregate_hidden", {"length": 32769}, "S of 1 to 32768"),
        ("aggregate_hidden", {"width": 383}, "H of 384 to 24576"),
        ("aggregate_hidden", {"width": 24577}, "H of 384 to 24576"),
        ("mhc_pre", {"width": 511}, "D of 512 to 16384"),
        ("mhc_pre", {"width": 16385}, "D of 512 to 16384"),
        ("mhc_pre", {"tokens": (1, 65537)}, "token count of 1 to 65536"),
        ("sinkhorn", {"iters": 101}, "iters of 1 to 100"),
        ("mhc_post", {"width": 383}, "D of 384 to 24576"),
        ("mhc_post", {"tokens": (2, 2**18 + 1)}, "token count of 1 to 524288"),
        (SINK, {"width": 256}, "D of 512"),
        (SINK, {"heads": 5}, "head count N"),
        (SINK, {"listed": 8192}, "K of 0 to 8191"),
        (SINK, {"scale": 0.0}, "scale must be above 0"),
        (SINK, {"scale": 1e-4, "dtype": FP16}, "for float16"),
    ],
    ids=str,
)
def test_it_refuses_what_omni_does_not_take(name, options, reason):
    with torch.device("meta"), pytest.raises(ValueError, match=reason):
        on_omni(name)(**MAKERS[name](**options))


def test_it_refuses_two_half_dtypes():
    with pytest.raises(ValueError, match=r"in one dtype.*not torch\.bfloat16 and torch\.float16"):
        on_omni("aggregate_hidden")(**aggregate() | {"weight": normal(3, 385, dtype=FP16)})


@every_operator
def test_it_refuses_the_950_and_unknown_chips(name):
    with simulate("950"), pytest.raises(ValueError, match="A2 and A3"):
        on_omni(name)(**MAKERS[name]())
    unknown = Chip("310p3", "npu", "unknown", 8, 8, 192 * 1024)
    assert "A2 and A3" in BACKEND.kernels[name].refuse(unknown, **MAKERS[name]())


@every_operator
def test_auto_takes_omni_and_never_the_shim(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with simulate("910b3"):
        choice = hp_ops.explain_backend(getattr(hp_ops, name), **MAKERS[name]())
    if "hp_omni_compat" in sys.modules["omni_training_custom_ops"].__file__:
        assert "shim" in choice.passed_over["omni"]
    else:
        assert choice.backend == "omni"


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("logit", [16.0, 0.0, -8.0, -12.0, -16.0, -64.0])
def test_127_pads_do_not_drown_a_key_with_a_very_low_logit(logit, dtype):
    """One key and the sink have the same logit, so each has half of the weight."""
    query, key_value = torch.zeros(1, 1, 1, 512, dtype=dtype), torch.ones(1, 1, 1, 512, dtype=dtype)
    query[..., 0] = logit * 16
    indices = torch.full((1, 1, 128), -1)
    indices[..., 100] = 0
    arguments = {"query": query, "key_value": key_value, "sparse_indices": indices, "sinks": torch.tensor([logit])}
    results = assert_matches_reference(SINK, arguments | {"scale": 1 / 16})
    assert (results[0] == 0.5).all()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sinks_too_large_to_encode_take_all_of_the_weight_or_none(dtype):
    arguments = sink(dtype, heads=16)
    arguments["sinks"][:3] = torch.tensor([-torch.inf, -1e30, 1e30])
    results = assert_matches_reference(SINK, arguments)
    assert not results[0][:, :, 2].any()
    assert not results["sinks"][:3].any()


def test_a_sink_gradient_that_cancels_is_off_by_no_more_than_the_outputs_rounding():
    """The gradient is the sink's share of `-d_out . out`, and Omni's out is in half precision."""
    arguments = sink(heads=1, length=1)
    arguments["sparse_indices"][1, 0, 0] = 0
    actual, exact = leaves_of(arguments), leaves_of(arguments, torch.float64)
    out, d_out = hp_eager.sparse_attention_with_sink(**exact), normal(2, 1, 1, 512)
    d_out = (d_out - out * (d_out * out).sum() / out.square().sum()).detach().to(BF16)
    out.backward(d_out.double())
    on_omni(SINK)(**actual).backward(d_out)
    rounding = 2**-8 * (d_out * out).norm()
    assert exact["sinks"].grad.abs() < rounding
    assert (actual["sinks"].grad - exact["sinks"].grad).abs() < rounding


def test_the_sink_bridge_reads_no_index_in_fake_mode():
    arguments = sink()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert npu_sparse_attention_with_scalar_sink(**arguments, rope_head_dim=64).shape == (2, 4, 2, 512)


def test_the_sink_bridge_saves_nine_tensors():
    saved = saved_by(functools.partial(npu_sparse_attention_with_scalar_sink, rope_head_dim=64), sink())
    statistic = ((1, 8, 2), torch.float32)
    assert [(tensor.shape, tensor.dtype) for tensor in saved] == [
        ((8, 2, 512), BF16),  # query
        ((20, 1, 512), BF16),  # keys, and a zero row in each sample
        ((8, 2, 64), BF16),
        ((20, 1, 64), BF16),
        ((8, 1, 6), torch.int32),
        statistic,
        statistic,
        ((2, 4, 2, 512), BF16),  # output
        statistic,
    ]


def test_the_sink_bridge_takes_no_queries():
    arguments = sink()
    arguments |= {"query": arguments["query"][:, :, :0], "sparse_indices": arguments["sparse_indices"][:, :0]}
    results = differentiate(functools.partial(npu_sparse_attention_with_scalar_sink, rope_head_dim=64), arguments)
    assert results[0].shape == (2, 0, 2, 512)
    assert not results["key_value"].any()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope_head_dim": 2}, "rope_head_dim must be at least 3"),
        ({"scale": -1.0}, "scale must be above 0"),
        ({"sinks": torch.zeros(3)}, "sinks must have shape"),
        ({"sparse_indices": torch.full((2, 4, 1), 9)}, "only 9 keys"),
    ],
)
def test_the_sink_bridge_names_a_bad_argument(changes, reason):
    with pytest.raises(ValueError, match=reason):
        npu_sparse_attention_with_scalar_sink(**sink() | {"rope_head_dim": 64} | changes)
