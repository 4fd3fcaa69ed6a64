"""Entering and leaving `npu_contracts`, and contracts that users add."""

import functools
import importlib.util
import subprocess
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from contracts_support import backward, layouts, saved_names, saving, trained
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hp_census import npu_contracts, register_contract
from hp_census._contracts import registry
from hp_census._contracts.block import standing_in

LIBRARIES = ("torch_npu", "cann_ops_transformer", "omni_training_custom_ops")


@pytest.fixture(autouse=True)
def _clean(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in LIBRARIES:
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.fixture
def load(monkeypatch):
    """Import a module from its source, for this test only."""

    def run(name, source="", **names):
        module = ModuleType(name)
        vars(module).update(names)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
        return module

    return run


@pytest.fixture
def real(load):
    source = "from functools import wraps\ndef npu_swiglu(x): return 'real'\ndef fast_gelu(x): return 'real'"
    return load("torch_npu", source, npu=SimpleNamespace(device_count=lambda: 8))


def test_the_libraries_are_there_inside_and_gone_after():
    namespaces = torch.ops.npu, torch.ops.custom
    with npu_contracts() as stand_in:
        import torch_npu

        assert torch_npu is stand_in
        assert all(importlib.util.find_spec(name).origin == "hp-census" for name in LIBRARIES)
    assert not set(LIBRARIES) & set(sys.modules)
    assert (torch.ops.npu, torch.ops.custom) == namespaces


def test_only_the_named_libraries_are_stood_in_for():
    with standing_in(None, ["torch_npu"]):
        assert set(LIBRARIES) & set(sys.modules) == {"torch_npu"}


def test_an_import_that_was_blocked_is_blocked_again(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with npu_contracts() as torch_npu:
        assert torch_npu.npu_swiglu(torch.ones(4)).shape == (2,)
    assert sys.modules["torch_npu"] is None


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_modules_that_hold_the_real_library_get_contracts_and_then_get_it_back(real, load, error):
    user = load("user", "import torch_npu as npu, torch\nfrom torch_npu import *\nops = torch.ops.npu")
    before, x = dict(vars(user)), torch.ones(4)
    with pytest.raises(error or StopIteration), npu_contracts():  # noqa: PT012
        with npu_contracts("9.1.0"):
            pass
        assert user.npu_swiglu(x).shape == user.ops.npu_swiglu(x).shape == sys.modules["torch_npu"].npu_swiglu(x).shape
        assert user.wraps is functools.wraps
        with pytest.raises(NotImplementedError, match="fast_gelu"):
            user.fast_gelu(x)
        raise error or StopIteration
    assert vars(user) == before
    assert sys.modules["torch_npu"] is real


def test_what_is_no_kernel_is_still_the_real_librarys(real, load):
    user = load("user", "import torch_npu")
    with npu_contracts() as torch_npu:
        assert user.torch_npu is torch_npu is not real
        assert torch_npu.npu.device_count() == 8
    assert user.torch_npu is real


def test_what_is_imported_inside_leads_to_the_real_library_after(real, load):
    with npu_contracts() as torch_npu:
        late = load("late", "import torch_npu\nfrom torch_npu import npu_swiglu")
        kept = torch_npu.npu_swiglu
    assert (late.torch_npu, late.npu_swiglu) == (real, real.npu_swiglu)
    assert kept(None) == torch_npu.npu_swiglu(None) == "real"


def test_without_a_real_library_a_kept_kernel_works_only_in_a_block(load):
    with npu_contracts():
        late = load("late", "from torch_npu import npu_swiglu")
    with pytest.raises(ImportError, match="torch_npu"):
        late.npu_swiglu(torch.ones(4))
    with npu_contracts():
        assert late.npu_swiglu(torch.ones(4)).shape == (2,)


def test_an_inner_block_has_its_own_release():
    with npu_contracts("9.1.0-beta.3") as torch_npu:
        with npu_contracts():
            assert torch_npu.__version__ == "2.7.1.post4"
        assert torch_npu.__version__ == "2.7.1.post8"


@pytest.mark.parametrize("text", ["version=9.2.0\n", '\ufeffpackage_name=toolkit\r\n Version = "9.2.1"\r\n'])
def test_the_installed_release_is_the_default(tmp_path, monkeypatch, text):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_bytes(text.encode())
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with npu_contracts() as torch_npu:
        assert torch_npu.__version__ == "2.13.0"


@pytest.mark.parametrize("cann", ["7.0", "26.1.0", "latest", ""])
def test_an_unknown_release_is_refused_before_anything_changes(cann):
    with pytest.raises(ValueError, match=r"name one of 8\.3, 8\.5, 9\.0"), npu_contracts(cann):
        pass
    assert "torch_npu" not in sys.modules


def test_any_other_kernel_is_named_when_it_is_called():
    with npu_contracts() as torch_npu:
        import cann_ops_transformer
        from torch_npu import npu_gelu

        for kernel, name in (
            (npu_gelu, "torch_npu.npu_gelu"),
            (torch_npu.npu.synchronize, "torch_npu.npu.synchronize"),
            (torch.ops.npu.npu_gelu.default, "torch.ops.npu.npu_gelu"),
            (torch.ops.custom.npu_unheard_of, "torch.ops.custom.npu_unheard_of"),
            (cann_ops_transformer.mega_moe, "cann_ops_transformer.mega_moe"),
        ):
            with pytest.raises(NotImplementedError, match=name):
                kernel(torch.ones(1))


def test_other_libraries_keep_their_operators_in_the_namespace_custom():
    with torch.library._scoped_library("custom", "FRAGMENT") as library, npu_contracts():
        assert not hasattr(torch.ops.custom, "doubled")
        library.define("doubled(Tensor x) -> Tensor")
        library.impl("doubled", lambda x: x * 2, "CPU")
        assert torch.ops.custom.doubled(torch.ones(())) == 2


def test_a_real_operator_that_meets_a_dispatch_mode_inside_stays_real():
    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
        library.impl("npu_swiglu", lambda x: x[:1] + 1, "CPU")
        held = torch.ops.npu.npu_swiglu.default
        with npu_contracts(), Passes():
            held(torch.ones(2))
        with Passes():
            assert torch.ops.npu.npu_swiglu(torch.ones(2)).item() == 2


def test_transformers_sees_no_npu_and_does_not_remember_the_stand_in():
    from transformers.utils.import_utils import is_torch_npu_available

    is_torch_npu_available.cache_clear()
    with npu_contracts():
        assert not is_torch_npu_available()
    assert is_torch_npu_available.cache_info().currsize == 0


@pytest.mark.parametrize("tensors", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_fake_tensors_left_in_caches_are_dropped_and_nothing_else_is(load, tensors):
    real_mask, older = torch.ones(2), torch.ones(2, device="meta")
    user = load(
        "user", masks={"cpu": real_mask, "older": older}, by_model={"a": {"rows": 3}}, slots=[None, real_mask],
        last=None, table=real_mask, seen=set(), memo=functools.lru_cache(torch.ones), clean=functools.cache(abs),
    )  # fmt: skip
    with pytest.raises(KeyError), npu_contracts(), tensors():  # noqa: PT012
        fake = user.memo(3)
        user.masks.update(cpu=fake, npu=(fake, fake), made=real_mask, tables={"cos": fake})
        user.by_model["a"]["mask"] = user.slots[0] = user.last = user.table = user.added = fake
        user.slots.append(fake)
        user.seen.add(fake)
        late = load("late", last=fake, masks={"npu": fake, "rows": user.clean(-3)})
        with npu_contracts():
            pass
        assert user.last is fake
        raise KeyError
    assert user.masks == {"cpu": real_mask, "older": older, "made": real_mask}
    assert (user.by_model, user.slots, user.seen) == ({"a": {"rows": 3}}, [None, real_mask], set())
    assert (user.last, user.table, hasattr(user, "added")) == (None, real_mask, False)
    assert (user.memo.cache_info().currsize, user.clean.cache_info().currsize) == (0, 1)
    assert (late.last, late.masks) == (None, {"rows": 3})


def test_a_script_keeps_its_results_and_loads_no_other_package():
    script = """
import sys, torch
from hp_census import npu_contracts
results, MASK_CACHE = [], {}
with npu_contracts() as torch_npu:
    out = torch_npu.npu_swiglu(torch.ones(4, device="meta"))
    results.append(out)
    MASK_CACHE[4] = out
assert out.shape == results[0].shape == (2,) and not MASK_CACHE
assert not {"hp_ops", "hp_eager", "transformers", "triton", "torch_npu"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_registered_contract_saves_what_it_lists():
    @register_contract("torch_npu.npu_norm", saves=["x", "bias", 1])
    def norm(x, weight, bias=None, *, groups=2):
        return torch.empty_like(x), x.new_empty(groups), groups

    arguments = {"x": trained(5, 4), "weight": trained(4)}
    with npu_contracts() as torch_npu:
        results, saved = saved_names(torch_npu.npu_norm, arguments)
        assert torch.ops.npu.npu_norm.default(*arguments.values(), groups=3)[1].shape == (3,)
    assert (saved, results[2]) == (["result1", "x"], 2)
    backward(results)
    assert layouts([value.grad for value in arguments.values()]) == layouts(list(arguments.values()))


def test_a_registered_contract_replaces_ours_and_may_differentiate_itself():
    with npu_contracts():
        from torch_npu import npu_swiglu

        register_contract("npu_swiglu")(lambda x: x.exp())
        out, saved = saving(npu_swiglu, trained(4))
    assert [tensor.data_ptr() for tensor in saved] == [out.data_ptr()]


@pytest.mark.parametrize(
    ("kernel", "saves", "error", "complaint"),
    [
        ("torch_nup.npu_gelu", None, ValueError, "does not name a kernel"),
        (mock.sentinel.function, None, TypeError, "takes a name"),
        ("npu_gelu", ["y"], ValueError, "cannot save 'y'"),
        ("npu_gelu", "x", TypeError, "is a list"),
    ],
)
def test_a_wrong_registration_is_refused(kernel, saves, error, complaint):
    with pytest.raises(error, match=complaint):
        register_contract(kernel, saves=saves)(lambda x: x)
    assert not registry._registered
