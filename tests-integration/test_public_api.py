"""What is public keeps working for good, so a change to it must be a deliberate change to public_api.txt."""

import argparse
import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

PACKAGES = ("hp_eager", "hp_ops", "hp_modules", "hp_census", "hp_omni_compat")
MODULES = (
    *PACKAGES,
    *(f"hp_eager.{name}" for name in ("checks", "packing", "precision")),
    *(f"hp_ops.{name}" for name in ("backends", "layers", "parallel", "simulation")),
    "hp_modules.simulation",
)


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return inspect.Signature(parameters)


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}"
    elif issubclass(value, Exception):
        yield f"{name}: {value.__base__.__name__}"
    else:
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        if not fields:
            yield f"{name}{signature(value)}"
        for member in sorted({*fields, *vars(value)}):
            if not member.startswith("_"):
                found = getattr(value, member, None)
                yield f"{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.dest != "help":
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest}"


def parser_of(module):
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        pytest.raises(SystemExit),
    ):
        importlib.import_module(module).main([])
    return parse.call_args.args[0]


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for module in ("hp_ops._cli.main", "hp_census._cli", "_hp_fuse.cli", "hp_modules._cli.main"):
        yield from flags(parser_of(module))


def test_names_signatures_and_flags():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("package", PACKAGES)
def test_all_else_is_private(package):
    folder = Path(importlib.import_module(package).__file__).parent
    public = {f"{module.partition('.')[2]}.py" for module in MODULES if module.startswith(f"{package}.")}
    assert {entry.name for entry in folder.iterdir() if not entry.name.startswith("_")} == {"py.typed", *public}


def test_importing_loads_no_optional_library():
    heavy = ("triton", "torch_npu", "transformers", "cann_ops_transformer", "omni_training_custom_ops")
    code = f"import sys, {', '.join(MODULES)}; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
