"""Kernels with planted faults, for the fixture `plant`."""

import hp_eager


def scaled(operator, factor=1.05):
    return lambda **arguments: getattr(hp_eager, operator)(**arguments) * factor


def wrong_gradient(operator, argument, factor=1.05):
    def run(**arguments):
        exact = arguments[argument]
        if exact is not None and exact.requires_grad:
            arguments[argument] = exact.view_as(exact)
            arguments[argument].register_hook(lambda gradient: gradient * factor)
        return getattr(hp_eager, operator)(**arguments)

    return run


def crashing(**arguments):
    raise RuntimeError("error 507015\nand a long log")


def crashing_in_backward(operator):
    def run(**arguments):
        out = getattr(hp_eager, operator)(**arguments)
        if out.requires_grad:
            out.register_hook(lambda gradient: crashing())
        return out

    return run
