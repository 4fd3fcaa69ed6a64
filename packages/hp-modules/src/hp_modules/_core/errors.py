"""The ways in which a factory declines a module."""


class UnknownModule(TypeError):
    """The factory is not for this kind of module. A plan that asks for it fails."""


class LeftAlone(TypeError):
    """The module is of the right kind, but may compute something else. `fuse` and plans report it and go on."""


class NothingToReplace(LeftAlone):
    """The module is of the right kind, but this instance has no work for the factory. No report lists it."""
