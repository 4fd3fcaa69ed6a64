"""What every operator keeps to on every back end. Operators feed it from their `cases.py`."""

import inspect

import pytest
import torch
from ops_support import (
    DEVICE,
    SUITES,
    RecordKernelOps,
    assert_close,
    assert_matches_reference,
    draw_for,
    on_backend,
    saved_beyond_inputs,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import hp_eager
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import (
    evaluate,
    expected_results,
    incoming_gradient,
    is_floating,
    outputs_of,
    with_leaves,
)
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate


def typical(suite, dtype=torch.float32):
    return next(iter(suite.cases.values()))(draw_for(dtype))


def relaid(tensor, layout):
    """The same values with other strides."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0:
        return tensor
    if layout == "transposed":
        axes = tuple(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    step = 2 if layout == "every other element" else 1
    room = tensor.new_empty(*tensor.shape[:-1], step * tensor.shape[-1] + 3)
    return room[..., 3::step].copy_(tensor)


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def floating_names(arguments):
    return [name for name, value in arguments.items() if is_floating(value)]


def second_derivatives(function, arguments, names, squared):
    """The derivative of the penalty on each gradient by each input alone, or the error that it raised.

    Unless the outputs are `squared` first, the incoming gradients have no graph.
    """
    leaves, found = with_leaves(arguments), {}
    roots = [output for output in outputs_of(function(**leaves)) if output.requires_grad]
    if not roots:
        return found
    total = sum(((root * root if squared else root) * incoming_gradient(root)).sum() for root in roots)
    try:
        gradients = torch.autograd.grad(total, [leaves[name] for name in names], create_graph=True)
    except RuntimeError as error:
        return {"any": error}
    for first, gradient in zip(names, gradients, strict=True):
        penalty = gradient.square().sum() + 0 * sum(leaves[name].nan_to_num(0, 0, 0).sum() for name in names)
        for second in names:
            try:
                (found[first, second],) = torch.autograd.grad(penalty, leaves[second], retain_graph=True)
            except RuntimeError as error:
                found[first, second] = error
    return found


def assert_second_derivatives(function, reference, arguments, names, may_refuse=True):
    for squared in (False, True):
        found = second_derivatives(function, arguments, names, squared)
        errors = [str(value) for value in found.values() if isinstance(value, RuntimeError)]
        assert all(may_refuse and "derivative" in error for error in errors), errors
        if len(errors) < len(found):
            for pair, expected in second_derivatives(reference, arguments, names, squared).items():
                if isinstance(found[pair], torch.Tensor):
                    assert (found[pair] - expected).norm() <= 1e-3 * expected.norm() + 1e-6, pair


class Conformance:
    """Subclass with a `backend`. It runs on each operator that has that back end."""

    backend = None
    exhaustive = ()  # The names of the tests that get this mark on this back end.

    def pytest_generate_tests(self, metafunc):
        suites = [suite for name, suite in SUITES.items() if self.backend in OPERATORS[name].backends]
        for kind, field in (("case", "cases"), ("empty", "empty"), ("invalid", "invalid"), ("huge", "huge")):
            if kind in metafunc.fixturenames:
                pairs = [(suite, name) for suite in suites for name in getattr(suite, field)]
                metafunc.parametrize(("suite", kind), pairs, ids=[f"{suite.operator}-{name}" for suite, name in pairs])
                return
        if "suite" in metafunc.fixturenames:
            marks = [pytest.mark.exhaustive] * (metafunc.function.__name__ in self.exhaustive)
            metafunc.parametrize("suite", [pytest.param(suite, id=suite.operator, marks=marks) for suite in suites])

    def check(self, suite, arguments, dtype=torch.float32, **options):
        return assert_matches_reference(suite, self.backend, arguments, dtype, **options)

    def check_dtypes(self, suite, arguments, results):
        reference = outputs_of(getattr(hp_eager, suite.operator)(**arguments))
        expected = {f"output {index}": output.dtype for index, output in enumerate(reference)}
        expected |= {f"d {name}": arguments[name].dtype for name in arguments if f"d {name}" in results}
        assert {name: result.dtype for name, result in results.items()} == expected

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    def test_matches_the_reference(self, suite, case, dtype):
        arguments = suite.cases[case](draw_for(dtype))
        self.check_dtypes(suite, arguments, self.check(suite, arguments, dtype))

    def test_fp16(self, suite):
        self.check(suite, typical(suite, torch.float16), torch.float16)

    def test_mixed_dtypes(self, suite):
        half, full = typical(suite, torch.bfloat16), typical(suite)
        first = floating_names(half)[0]
        for arguments in ({**full, first: half[first]}, {**half, first: full[first]}):
            self.check_dtypes(suite, arguments, self.check(suite, arguments, torch.bfloat16))

    @pytest.mark.parametrize("layout", ["transposed", "padded rows", "every other element"])
    def test_strided_inputs_and_incoming_gradient(self, suite, layout):
        arguments = {name: relaid(value, layout) for name, value in typical(suite).items()}
        self.check(suite, arguments, gradient=lambda output: relaid(incoming_gradient(output), layout))

    def test_overlapping_rows(self, suite):
        """As `unfold` gives: two axes with a stride of 1, from which torch infers an unexpected order."""
        arguments = typical(suite)
        name, main = next(iter(arguments.items()))
        main = main.contiguous()
        self.check(suite, {**arguments, name: main.as_strided(main.shape, (*main.stride()[:-2], 1, 1))})

    def test_broadcast_incoming_gradient(self, suite):
        """What `out.sum().backward()` sends: every stride is zero."""
        arguments = typical(suite)
        results = [
            evaluate(on_backend(suite, self.backend), arguments, gradient=gradient)
            for gradient in (lambda output: output.new_ones(()).expand(output.shape), torch.ones_like)
        ]
        for name, expected in results[1].items():
            torch.testing.assert_close(results[0][name], expected, rtol=1e-4, atol=1e-5)

    def test_frozen_inputs(self, suite):
        arguments = typical(suite)
        names = [name for name in floating_names(arguments) if name not in suite.constants]
        for trained in names:
            self.check(suite, arguments, frozen=[name for name in names if name != trained])

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_gradients(self, suite, mode):
        arguments = typical(suite)
        expected = expected_results(suite, arguments, frozen=arguments)
        with mode():
            assert_close(evaluate(on_backend(suite, self.backend), arguments), expected, suite.tolerance(torch.float32))

    def test_autocast(self, suite):
        arguments = typical(suite)

        def call(**leaves):
            with torch.autocast(DEVICE, dtype=torch.bfloat16):
                return suite.function(**leaves, backend=self.backend)

        results = evaluate(call, arguments)
        exact_to = torch.bfloat16 if suite.autocasts else torch.float32
        assert_close(results, expected_results(suite, arguments), suite.tolerance(exact_to))
        with torch.autocast(DEVICE, dtype=torch.bfloat16):
            self.check_dtypes(suite, arguments, results)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    def test_writes_to_nothing_it_was_given_and_repeats(self, suite, dtype):
        leaves = with_leaves(typical(suite, dtype))
        watched = [(tensor, tensor.detach().clone()) for tensor in tensors_in(leaves).values()]

        def watch(tensor):
            watched.append((tensor, tensor.detach().clone()))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
            outputs = [watch(output) for output in outputs_of(suite.function(**leaves, backend=self.backend))]
        roots = [output for output in outputs if output.requires_grad]
        if roots:
            incoming = [watch(incoming_gradient(root)) for root in roots]
            inputs = [leaves[name] for name in floating_names(leaves) if name not in suite.constants]
            first = [watch(gradient) for gradient in torch.autograd.grad(roots, inputs, incoming, retain_graph=True)]
            torch.testing.assert_close(list(torch.autograd.grad(roots, inputs, incoming)), first)
        for tensor, before in watched:
            torch.testing.assert_close(tensor, before, rtol=0, atol=0, equal_nan=True)

    def test_a_second_derivative_is_right_or_an_error(self, suite):
        arguments = typical(suite)
        names = [name for name in floating_names(arguments) if name not in suite.constants]
        functions = on_backend(suite, self.backend), getattr(hp_eager, suite.operator)
        assert_second_derivatives(*functions, arguments, names, may_refuse=self.backend != "eager")

    def test_empty_inputs_launch_nothing_and_stay_connected(self, suite, empty):
        arguments, launches = suite.empty[empty](draw_for()), []
        with simulate(Simulation(CHIPS["cpu"], on_launch=launches.append)):
            results = self.check(suite, arguments)
        assert not launches
        assert all(f"d {name}" in results for name in floating_names(arguments) if name not in suite.constants)

    def test_invalid_arguments_are_named_before_any_launch(self, suite, invalid):
        arguments = {**typical(suite), **suite.invalid[invalid](draw_for())}
        with RecordKernelOps() as record, pytest.raises((TypeError, ValueError), match=rf"\b{invalid.split(':')[0]}\b"):
            suite.function(**arguments, backend=self.backend)
        assert not record.calls

    def test_a_tensor_on_another_device_is_named(self, suite):
        arguments = typical(suite)
        for name in list(tensors_in(arguments))[1:]:
            with pytest.raises(ValueError, match=rf"\b{name}\b"):
                suite.function(**{**arguments, name: arguments[name].to("meta")}, backend=self.backend)

    def test_takes_the_arguments_of_the_reference(self, suite):
        ours = dict(inspect.signature(suite.function).parameters)
        backend = ours.pop("backend")
        assert (backend.kind, backend.default) == (inspect.Parameter.KEYWORD_ONLY, "auto")
        theirs = inspect.signature(getattr(hp_eager, suite.operator)).parameters
        assert [(p.name, p.kind, p.default) for p in ours.values()] == [
            (p.name, p.kind, p.default) for p in theirs.values()
        ]


class CustomOpConformance(Conformance):
    """And what our own back ends add, by being custom ops."""

    def test_both_routes_give_and_save_the_same(self, suite):
        """A dispatch mode sends the call through the custom op, which a plain call bypasses."""

        def run():
            saved = []

            def pack(tensor):
                saved.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()))
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return evaluate(on_backend(suite, self.backend), typical(suite)), saved

        direct, saved_directly = run()
        with RecordKernelOps():
            dispatched, saved_by_the_op = run()
        torch.testing.assert_close(direct, dispatched)
        assert saved_directly == saved_by_the_op

    def test_opcheck(self, suite):
        with RecordKernelOps() as record:
            evaluate(on_backend(suite, self.backend), typical(suite))
        for op, arguments in dict(record.calls).items():
            differentiable = not op.name().endswith("_backward")
            leaves = [
                value.detach().requires_grad_(differentiable) if is_floating(value) else value for value in arguments
            ]
            # Tracing sees only the fake rule and the autograd formula, which the back ends share.
            traced = ["test_autograd_registration", "test_aot_dispatch_dynamic"] if self.backend == "torch" else []
            results = torch.library.opcheck(op, tuple(leaves), test_utils=["test_schema", "test_faketensor", *traced])
            assert set(results.values()) == {"SUCCESS"}

    def test_compiles_to_one_graph(self, suite):
        torch._dynamo.reset()
        function, arguments = suite.function, typical(suite)
        compiled = torch.compile(
            lambda **leaves: function(**leaves, backend=self.backend), fullgraph=True, backend="aot_eager"
        )
        assert_close(evaluate(compiled, arguments), expected_results(suite, arguments), suite.tolerance(torch.float32))

    def test_selective_checkpointing_can_keep_our_outputs(self, suite):
        def keep_ours(context, op, *args, **kwargs):
            return CheckpointPolicy.MUST_SAVE if op.namespace == "hp" else CheckpointPolicy.PREFER_RECOMPUTE

        def call(**leaves):
            return checkpoint(
                lambda: suite.function(**leaves, backend=self.backend),
                use_reentrant=False,
                context_fn=lambda: create_selective_checkpoint_contexts(keep_ours),
            )

        arguments = typical(suite)
        assert_close(evaluate(call, arguments), expected_results(suite, arguments), suite.tolerance(torch.float32))

    def test_fake_tensors_give_the_real_shapes(self, suite):
        def describe(arguments):
            results = evaluate(on_backend(suite, self.backend), arguments, gradient=torch.ones_like)
            return {name: (result.shape, result.dtype) for name, result in results.items()}

        with FakeTensorMode():
            fake = describe(next(iter(suite.cases.values()))(Draw(torch.float32, DEVICE, values=False)))
        assert fake == describe(typical(suite))

    def test_saves_what_the_torch_back_end_saves(self, suite):
        arguments = typical(suite, torch.bfloat16)
        saved = [saved_beyond_inputs(on_backend(suite, backend), arguments) for backend in (self.backend, "torch")]
        assert saved[0] == saved[1]
