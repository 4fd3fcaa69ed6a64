"""`hp-ops doctor`: the installation, and the back end that each operator gets on it."""

import json
from dataclasses import asdict

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hp_ops._cli.environment import Environment, find_problems
from hp_ops._conformance.cases import Draw, Suite, all_suites
from hp_ops._conformance.compare import with_leaves
from hp_ops._core.backend_text import VARIABLE
from hp_ops._core.operator import BackendChoice, explain_backend, order_for_auto
from hp_ops._core.text import one_line, table
from hp_ops._core.tuning import tuning_of


def _choice(suite: Suite, device: str) -> BackendChoice:
    with FakeTensorMode():
        arguments = with_leaves(suite.workload(Draw(torch.bfloat16, device, values=False)))
    return explain_backend(suite.function, **arguments)


def _why(operator: str, choice: BackendChoice, device: torch.device) -> str:
    order = order_for_auto(operator, device)
    if choice.backend not in order:
        return f"{VARIABLE} names it"
    if tuning_of(device).backends.get(operator) == choice.backend:
        return "the fastest, by hp-ops tune"
    tried = [f"{backend}: {choice.passed_over[backend]}" for backend in order[: order.index(choice.backend)]]
    return "; ".join(tried) or f"first choice on {device.type}"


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
    device = torch.device(environment.device)
    print("Installed", table(list(installed.items()), "  "), "", sep="\n")
    print(f"Back ends on {environment.device} ({environment.chip}), for bf16 at a real model's size")
    print(
        table([(name, choice.backend, _why(name, choice, device)) for name, choice in choices.items()], "  "),
        end="\n\n",
    )
    if problems:
        print("Not a supported set:", *(f"  - {one_line(problem)}" for problem in problems), sep="\n")
    else:
        print("This is a supported set." + (" No NPU is in use." if device.type != "npu" else ""))
    return 1 if problems else 0
