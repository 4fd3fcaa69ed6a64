"""Adding a back end from outside hp-ops, choosing among back ends, and asking which exist and which ran.

A plug-in passes a `Backend` to `register`. If a package does that in a module which it lists in the entry point group
`hp_ops.backends`, under the back end's name, hp-ops imports that module at the first call of any operator.

Under `torch.compile`, a kernel's `refuse` and `avoid` are traced with the model. Mark whatever they call that cannot
be traced, such as an import, with `constant_when_compiled`.
"""

from hp_ops._core.backend_text import backend_for, check_backend_name, check_backend_text, has_backend, override_auto
from hp_ops._core.backends import Backend, Kernel, register, unregister
from hp_ops._core.chips import Chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.recording import record_backends

__all__ = [
    "Backend",
    "Chip",
    "Kernel",
    "backend_for",
    "check_backend_name",
    "check_backend_text",
    "constant_when_compiled",
    "has_backend",
    "override_auto",
    "record_backends",
    "register",
    "unregister",
]
