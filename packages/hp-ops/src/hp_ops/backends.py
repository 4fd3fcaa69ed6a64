"""Adding a back end from outside hp-ops, and asking which back ends exist.

A plug-in passes a `Backend` to `register`. If a package does that in a module which it lists in the entry point group
`hp_ops.backends`, under the back end's name, hp-ops imports that module at the first call of any operator.

Under `torch.compile`, a kernel's `refuse` and `avoid` are traced with the model. Mark whatever they call that cannot
be traced, such as an import, with `constant_when_compiled`.
"""

from hp_ops._core.backends import Backend, Kernel, register
from hp_ops._core.chips import Chip
from hp_ops._core.operator import check_backend_name, constant_when_compiled, has_backend

__all__ = ["Backend", "Chip", "Kernel", "check_backend_name", "constant_when_compiled", "has_backend", "register"]
