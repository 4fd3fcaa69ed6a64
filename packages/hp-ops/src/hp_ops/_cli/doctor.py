"""`hp-ops doctor`: the installation, and the back end that each operator gets on it."""

import json
from dataclasses import asdict

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hp_ops._cli.environment import Environment, find_problems
from hp_ops._conformance.cases import Draw, Suite, all_suites
from hp_ops._conformance.compare import with_leaves
from hp_ops._core.backends import auto_order
from hp_ops._core.operator import BackendChoice, explain_backend
from hp_ops._core.text import one_line, table


def _choice(suite: Suite, device: str) -> BackendChoice:
    with FakeTensorMode():
        arguments = with_leaves(suite.workload(Draw(torch.bfloat16, device, values=False)))
    return explain_backend(suite.function, **arguments)


def _why(choice: BackendChoice, device_type: str) -> str:
    order = auto_order(device_type)
    tried = [f"{backend}: {choice.passed_over[backend]}" for backend in order[: order.index(choice.backend)]]
    return "; ".join(tried) or f"first choice on {device_type}"


def doctor(environment: Environment, as_json: bool) -> int:
    problems = find_problems(environment)
    choices = {suite.operator: _choice(suite, environment.device) for suite in all_suites()}
    if as_json:
        operators = {name: asdict(choice) for name, choice in choices.items()}
        print(
            json.dumps(
                {"schema": 1, "environment": asdict(environment), "problems": problems, "operators": operators},
                indent=2,
            )
        )
        return 1 if problems else 0

    installed = {"Python": f"{environment.python} on {environment.platform}", "CANN": environment.cann or "not found"}
    installed |= {"torch-npu": "not installed", "triton-ascend": "not installed"} | environment.packages
    device_type = torch.device(environment.device).type
    print("Installed", table(list(installed.items()), "  "), "", sep="\n")
    print(f"Back ends on {environment.device} ({environment.chip}), for bf16 at a real model's size")
    print(
        table([(name, choice.backend, _why(choice, device_type)) for name, choice in choices.items()], "  "), end="\n\n"
    )
    if problems:
        print("Not a supported set:", *(f"  - {one_line(problem)}" for problem in problems), sep="\n")
    else:
        print("This is a supported set." + (" No NPU is in use." if device_type != "npu" else ""))
    return 1 if problems else 0
