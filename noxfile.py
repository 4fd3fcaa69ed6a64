"""`tools/test` runs every default session, two at a time. `nox -s NAME -- ARGS` runs one, with ARGS for its tool."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox
from filelock import FileLock
from python_discovery import get_interpreter

ROOT = Path(__file__).parent
CONSTRAINTS = ROOT / "constraints.txt"
PIP_INSTALL = ("--quiet", "--no-compile")
# torch is a need of every package; the rest only runs tests and builds wheels.
SHARED = ("torch", "pytest", "hypothesis", "hatchling")
# Each package, after those of ours that it needs.
NEEDS = {
    "hp-eager": ("hp-eager",),
    "hp-ops": ("hp-eager", "hp-ops"),
    "hp-modules": ("hp-eager", "hp-ops", "hp-modules"),
    "hp-census": ("hp-census",),
    "hp-omni-compat": ("hp-eager", "hp-ops", "hp-omni-compat"),
}
MODEL_LIBRARIES = ("transformers", "peft", "accelerate")
# Installed without their own requirements, which would bring another torch.
PEERS, PEER_NEEDS = ("fla-core", "liger-kernel"), ("einops", "matplotlib")
# The oldest release that we support, and one that a trainer pins. Every other session runs on the newest.
TRANSFORMERS_RELEASES = ("4.57", "5.9")
TRAINER_TESTS = "tests-integration/trainers/trainers_test_"
OLDEST_TORCH = "2.7.1"
STACK_SAMPLE = (
    "packages/hp-ops/tests/test_conformance.py::TestEager::test_fp16",
    "packages/hp-ops/tests/test_conformance.py::TestTorch::test_matches_the_reference",
    "packages/hp-ops/tests/test_conformance.py::TestTorch::test_compiles_to_one_graph",
    "packages/hp-ops/tests/test_conformance.py::TestTriton::test_fp16",
    "packages/hp-ops/tests/test_routes.py",
    "packages/hp-modules/tests/test_families.py::test_fused_model_trains_and_generates_as_stock",
    "packages/hp-modules/tests/test_families.py::test_compiles_to_one_graph_that_holds_our_operators",
    "packages/hp-modules/tests/test_families.py::test_compiles_for_dynamic_shapes[qwen3_next-False]",
    "packages/hp-modules/tests/test_indexed_attention.py::test_a_compiled_layer_makes_one_graph",
    "packages/hp-modules/tests/test_fuse.py",
    "packages/hp-modules/tests/test_modes.py",
    "packages/hp-census/tests/test_command.py",
    "packages/hp-census/tests/test_internals.py",
    "packages/hp-census/tests/test_real_runs.py",
    "packages/hp-census/tests/test_schedule.py",
    "packages/hp-census/tests/test_tracing.py",
)
SMALL_CENSUS = ("llama", "--set", "num_hidden_layers=2", "--seq-len", "128", "--compare")

nox.options.default_venv_backend = "virtualenv"
# Installing compiles nothing, so that only what is imported costs time. That bytecode must then be kept.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _find_ascend_python() -> str | None:
    """A Python that triton-ascend 3.2.0 has wheels for: this one, or else one from pyenv or the PATH."""
    if sys.version_info < (3, 12):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    from_pyenv = sorted(map(str, pyenv.glob("versions/3.1[01].*/bin/python")), reverse=True)
    found = get_interpreter(">=3.10,<3.12", try_first_with=from_pyenv)
    return None if found is None else found.system_executable


ASCEND_PYTHON = _find_ascend_python()


def _skip_without_ascend_python(session: nox.Session) -> None:
    if ASCEND_PYTHON is None:
        session.skip("triton-ascend needs Python 3.10 or 3.11, and neither is on the PATH or in pyenv")


def _link_shared_tools(session: nox.Session) -> None:
    """Install torch once for all sessions: it takes longer than most of their tests."""
    version = session.run_install("python", "-VV", silent=True, log=False)
    key = hashlib.sha256(f"{version}{SHARED}{CONSTRAINTS.read_text()}".encode()).hexdigest()[:12]
    shared = (session.cache_dir / f"shared-{key}").resolve()
    with FileLock(f"{shared}.lock"):
        if not shared.exists():
            staged = shared.with_suffix(".partial")
            shutil.rmtree(staged, ignore_errors=True)
            session.install(*PIP_INSTALL, "-c", str(CONSTRAINTS), "--target", str(staged), *SHARED)
            staged.rename(shared)
    for site_packages in Path(session.virtualenv.location).glob("lib/python*/site-packages"):
        (site_packages / "shared-tools.pth").write_text(f"{shared}\n")


def _folders(*packages: str) -> list[str]:
    return [str(ROOT / "packages" / package) for package in packages]


def _install(session: nox.Session, *requirements: str) -> None:
    _link_shared_tools(session)
    session.install(*PIP_INSTALL, "--no-build-isolation", "-c", str(CONSTRAINTS), *requirements)


def _pytest(session: nox.Session, *arguments: str, interpret: bool = True) -> None:
    env = {} if interpret else {"TRITON_INTERPRET": "0"}
    session.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, *session.posargs, env=env)


def _test_package(session: nox.Session, *optional: str) -> None:
    """Test the package's wheel beside the lowest versions of our other packages that it allows."""
    _link_shared_tools(session)
    with tempfile.TemporaryDirectory() as folder:
        session.run_install("python", "-m", "tools.lowest_versions", session.name, folder)
        _install(session, *map(str, Path(folder).glob("*.whl")), *optional)
    _pytest(session, f"packages/{session.name}")


def _install_ascend_stack(session: nox.Session, torch: str, *packages: str) -> None:
    """An NPU's stack as far as a host can run it: no torch_npu, and kernels in triton-ascend's interpreter."""
    _skip_without_ascend_python(session)
    tools = ("numpy<2", "pybind11", "pytest", "hypothesis")
    session.install(*PIP_INSTALL, f"torch=={torch}", *tools, *MODEL_LIBRARIES, *_folders(*packages))
    # PyPI's torch brings upstream Triton, which owns the same files as triton-ascend.
    session.run_install("python", "-m", "pip", "uninstall", "--quiet", "--yes", "triton", "triton-ascend")
    session.install(*PIP_INSTALL, "-c", str(CONSTRAINTS), "triton-ascend")


def _install_trl(session: nox.Session, *others: str) -> None:
    if sys.version_info < (3, 11):
        session.skip("TRL needs Python 3.11 or later")
    _install(session, *_folders(*NEEDS["hp-modules"]), "trl", *others)


def _install_deepspeed(session: nox.Session) -> None:
    _install(session, "setuptools", "wheel")
    session.install(*PIP_INSTALL, "--no-build-isolation", "deepspeed==0.20.3", env={"DS_ACCELERATOR": "cpu"})


def _compile_for_ascend(session: nox.Session, *arguments: str) -> None:
    _skip_without_ascend_python(session)
    _install(session, *_folders(*NEEDS["hp-ops"]), "triton-ascend", "pybind11", "numpy<2")
    session.run("python", "-m", "tools.compile_check", *arguments)


# The longest sessions come first, so that two at a time finish together.


@nox.session(name="hp-ops")
def ops(session: nox.Session) -> None:
    """hp-ops with its `triton` extra. The kernels run in the interpreter, or on the accelerator if there is one."""
    _test_package(session, "triton", "numpy")


@nox.session(name="all")
def together(session: nox.Session) -> None:
    """The five packages as the root project installs them: real models, several ranks, the examples and the tools."""
    _install(session, str(ROOT), *MODEL_LIBRARIES, "triton")
    _pytest(session, "tests-integration", "tools")


@nox.session(name="hp-modules")
def modules(session: nox.Session) -> None:
    """hp-modules, with the Transformers that its tests compare against."""
    _test_package(session, *MODEL_LIBRARIES, "triton")


@nox.session(name="cann-8.5.0", python=ASCEND_PYTHON)
def oldest_stack(session: nox.Session) -> None:
    """On the oldest stack: one case of every operator on each back end, a step of each kind of model, the census."""
    _install_ascend_stack(session, OLDEST_TORCH, *NEEDS["hp-modules"], "hp-census")
    _pytest(session, *STACK_SAMPLE)


@nox.session
def transformers(session: nox.Session) -> None:
    """Fusing, packing and the census on other releases of Transformers. `nox -s transformers -- 5.13` names one."""
    releases, session.posargs[:] = [*session.posargs] or TRANSFORMERS_RELEASES, []
    _install(session, *_folders(*NEEDS["hp-modules"]), "triton", "psutil")  # Continuous batching needs psutil.
    for release in releases:
        # The constraints would hold Transformers at the newest release, so they are left out.
        requirements = (f"transformers=={release}.*", *_folders("hp-census"))
        session.install(*PIP_INSTALL, "--no-build-isolation", *requirements)
        _pytest(
            session,
            "tests-integration/test_fusion_sweep.py::test_fused_model_equals_stock",
            "tests-integration/test_transformers_releases.py",
            "packages/hp-modules/tests/test_triton_gdn.py",
            "packages/hp-modules/tests/test_positions_and_masks.py",
            "packages/hp-modules/tests/test_attention_settings.py",
            "packages/hp-modules/tests/test_own_forwards.py",
        )


@nox.session(name="ascend-compile", python=ASCEND_PYTHON)
def ascend_compile(session: nox.Session) -> None:
    """Compile every Triton kernel for the 910B3 with each CANN's compiler, and show that planted faults are caught."""
    _compile_for_ascend(session, *(session.posargs or ("--chip", "910b3")))
    if not session.posargs:
        _pytest(session, *sorted(map(str, ROOT.glob("tools/tests/ascend_test_*.py"))), interpret=False)


@nox.session(name="hp-census")
def census(session: nox.Session) -> None:
    """hp-census with none of our other packages."""
    _test_package(session)


@nox.session(name="cuda-compile")
def cuda_compile(session: nox.Session) -> None:
    """Compile every Triton kernel for sm_90."""
    _install(session, *_folders(*NEEDS["hp-ops"]), "triton", "numpy")
    session.run("python", "-m", "tools.compile_check", "--chip", "cuda", *session.posargs)


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    parsers = "tree-sitter", "tree-sitter-bash"
    _install(session, "mypy", "nox", "transformers", "rich", "matplotlib", "types-PyYAML", *parsers)
    session.run("mypy", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Outside the checkout: hp-eager's wheel alone, then the census from all five wheels, and from a git URL."""
    _install(session, "build")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        for package in _folders(*NEEDS):  # by way of the source archive, so that both are known to be whole
            session.run("python", "-m", "build", "--no-isolation", "--outdir", folder, package, silent=True)
        wheels = sorted(str(wheel) for wheel in Path(folder).glob("*.whl"))
        session.install(*PIP_INSTALL, *(wheel for wheel in wheels if "hp_eager" in wheel))
        session.run(
            "python", "-c", "import torch, hp_eager; assert hp_eager.rms_norm(torch.full([4], 2.0), None, 0).sum() == 4"
        )
        session.install(*PIP_INSTALL, "-c", str(CONSTRAINTS), *wheels)
        session.run("hp-census", *SMALL_CENSUS)
        session.run("hp-ops", "doctor")
        session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", *NEEDS)
        session.install(*PIP_INSTALL, f"git+{ROOT.as_uri()}")
        session.run("hp-census", *SMALL_CENSUS)


@nox.session(name="torch-npu-wheels")
def torch_npu_wheels(session: nox.Session) -> None:
    """Our vendor calls and the census's contracts, against the real torch_npu wheel of each CANN release."""
    _install(session, *_folders(*NEEDS["hp-ops"], "hp-census"))
    _pytest(session, *sorted(map(str, ROOT.glob("tools/tests/wheels_test_*.py"))))


@nox.session
def peers(session: nox.Session) -> None:
    """Against FLA, Liger and verl. A session of its own, because Transformers switches to FLA once it is installed."""
    _install(session, *_folders(*NEEDS["hp-modules"], "hp-census"), "transformers", "triton", "einops")
    session.install(*PIP_INSTALL, "--no-deps", "-c", str(CONSTRAINTS), *PEERS, "verl")
    _pytest(session, *sorted(map(str, ROOT.glob("tests-integration/peers_test_*.py"))))


@nox.session
def trl(session: nox.Session) -> None:
    """TRL's DPO and GRPO through hp-fuse, against stock."""
    _install_trl(session)
    _pytest(session, f"{TRAINER_TESTS}trl.py", f"{TRAINER_TESTS}trl_heads.py")


@nox.session(name="hp-omni-compat")
def omni_compat(session: nox.Session) -> None:
    """hp-omni-compat with only its needs."""
    _test_package(session)


@nox.session(name="hp-eager")
def eager(session: nox.Session) -> None:
    """hp-eager alone."""
    _test_package(session)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and no private name of one package in another."""
    session.install(*PIP_INSTALL, "-c", str(CONSTRAINTS), "ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("python", "-m", "tools.private_names")


@nox.session(default=False)
def exhaustive(session: nox.Session) -> None:
    """The tests with this mark, which the default sessions have no time for."""
    _install(session, str(ROOT), *MODEL_LIBRARIES, "triton")
    _pytest(session, "-m", "exhaustive")


@nox.session(name="cann-8.5.0-full", python=ASCEND_PYTHON, default=False)
def oldest_stack_in_full(session: nox.Session) -> None:
    """All tests of the operators, the modules and the census on the oldest stack."""
    packages = (*NEEDS["hp-modules"], "hp-census")
    _install_ascend_stack(session, OLDEST_TORCH, *packages)
    _pytest(session, *(f"packages/{package}" for package in packages), "-m", "not stack_independent")


@nox.session(name="ascend-compile-full", python=ASCEND_PYTHON, default=False)
def ascend_compile_in_full(session: nox.Session) -> None:
    """Compile every Triton kernel for 910B, 910C and 950, with each CANN's compiler."""
    _compile_for_ascend(session, *session.posargs)


@nox.session(name="torch-2.10", python=ASCEND_PYTHON, default=False)
def trainers_stack(session: nox.Session) -> None:
    """A sample of all five packages on the torch that most Ascend trainers ship."""
    _install_ascend_stack(session, "2.10.0", *NEEDS)
    _pytest(session, *STACK_SAMPLE, "packages/hp-eager", "packages/hp-omni-compat")


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Time and bytes, against the references and the peers. On an accelerator, add --no-venv to use your own stack."""
    if session.venv_backend != "none":
        _install(session, *_folders(*NEEDS["hp-modules"]), "transformers", "triton", *PEER_NEEDS)
        session.install(*PIP_INSTALL, "--no-deps", "-c", str(CONSTRAINTS), *PEERS)
    session.run("python", "-m", "tools.bench", *session.posargs)


@nox.session(name="census-ranks", default=False)
def census_ranks(session: nox.Session) -> None:
    """The census against two and four real ranks, in more layouts than `all` has time for."""
    _install(session, str(ROOT), *MODEL_LIBRARIES)
    _pytest(session, "tests-integration/ranks_test_census.py")


@nox.session(name="census-accuracy", default=False)
def census_accuracy(session: nox.Session) -> None:
    """The census against published step times and peaks. It fails if a target is missed."""
    _install(session, *_folders(*NEEDS["hp-modules"], "hp-census"), *MODEL_LIBRARIES)
    session.run("python", "-m", "tools.census_accuracy", *session.posargs)


def _pinned(package: str) -> str:
    return next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith(f"{package}=="))


def _install_trainer(session: nox.Session, *trainer: str) -> None:
    """The trainer chooses its own Transformers, PEFT and TRL. Only torch is ours."""
    _link_shared_tools(session)
    session.install(*PIP_INSTALL, _pinned("torch"), *trainer)
    session.install(*PIP_INSTALL, "--no-build-isolation", *_folders(*NEEDS["hp-modules"], "hp-census"))


@nox.session(default=False)
def llamafactory(session: nox.Session) -> None:
    """LLaMA-Factory's SFT, DPO and KTO through hp-fuse. The census against its peaks."""
    _install_trainer(session, "llamafactory==0.9.5", _pinned("bitsandbytes"))
    # PyPI builds these two for CUDA, so they fail to load beside a CPU build of torch. Text needs only that
    # torchaudio can be imported.
    session.run_install("python", "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision")
    for library in Path(session.virtualenv.location).glob("lib/python*/site-packages/torchaudio/lib/*.so"):
        library.unlink()
    _pytest(session, *sorted(map(str, ROOT.glob(f"{TRAINER_TESTS}llamafactory*.py"))))


@nox.session(name="ms-swift", default=False)
def ms_swift(session: nox.Session) -> None:
    """ms-swift's SFT, DPO and GRPO through hp-fuse, and the census against its peaks."""
    # Its GRPO imports msgspec without asking for it.
    _install_trainer(session, "ms-swift==4.6.0", "msgspec", _pinned("bitsandbytes"))
    patches = ROOT / f"{TRAINER_TESTS}swift_patches.py"
    _pytest(session, *sorted(str(path) for path in ROOT.glob(f"{TRAINER_TESTS}swift*.py") if path != patches))
    _pytest(session, str(patches))  # It patches Transformers for the rest of its process.


@nox.session(name="trl-full", default=False)
def trl_in_full(session: nox.Session) -> None:
    """TRL's other objectives through hp-fuse, its heads under FSDP2 and ZeRO-3, and the census against its peaks."""
    _install_trl(session, "peft", *_folders("hp-census"))
    _install_deepspeed(session)
    names = ("objectives", "ranks", "census", "context", "written")
    _pytest(session, *(f"{TRAINER_TESTS}trl_{name}.py" for name in names))


@nox.session(default=False)
def verl(session: nox.Session) -> None:
    """verl's heads through hp-fuse and in the census, without its engine, which needs accelerators."""
    _install_trainer(session, "verl==0.9.1")
    _pytest(session, f"{TRAINER_TESTS}verl.py", f"{TRAINER_TESTS}verl_census.py")


@nox.session(default=False)
def deepspeed(session: nox.Session) -> None:
    """DeepSpeed's ZeRO stages on two CPU ranks: fused against stock, and the census against their peaks."""
    _install(session, *_folders(*NEEDS["hp-modules"], "hp-census"), *MODEL_LIBRARIES)
    _install_deepspeed(session)
    _pytest(session, *sorted(map(str, ROOT.glob(f"{TRAINER_TESTS}deepspeed*.py"))))


@nox.session(default=False)
def qlora(session: nox.Session) -> None:
    """QLoRA with bitsandbytes on the CPU: fused against stock, and the census against its peaks."""
    _install(session, *_folders(*NEEDS["hp-modules"], "hp-census"), *MODEL_LIBRARIES, "bitsandbytes")
    _pytest(session, *sorted(map(str, ROOT.glob("tests-integration/qlora_test_*.py"))))


@nox.session(name="context-parallel", default=False)
def context_parallel(session: nox.Session) -> None:
    """Context parallelism on two, three and four gloo ranks, against one rank."""
    _install(session, *_folders(*NEEDS["hp-modules"], "hp-census"), *MODEL_LIBRARIES)
    _pytest(session, *sorted(map(str, ROOT.glob("tests-integration/context_test_*.py"))), f"{TRAINER_TESTS}example.py")


@nox.session(name="fusion-sweep", default=False)
def fusion_sweep(session: nox.Session) -> None:
    """Shrink every causal and vision-language type of Transformers, fuse it, and compare it with stock."""
    _install(session, *_folders(*NEEDS["hp-modules"]), "transformers")
    session.run("python", "-m", "tools.fusion_sweep", *session.posargs)


@nox.session(default=False)
def release(session: nox.Session) -> None:
    """`nox -s release -- 9.0.0` builds the wheels and that CANN's pins under dist/. `--package NAME` builds one."""
    _install(session, *_folders(*NEEDS["hp-ops"]))
    session.run("python", "-m", "tools.release", *session.posargs)
