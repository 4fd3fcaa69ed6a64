"""Showing that code is a pure function of its inputs, its module's weights, and values that a guard can compare.

The code may assign nothing outside itself, and may call only torch's operators, a few builtins and other pure code. No
list, dict or tensor from outside may reach its variables, so whatever it changes in place is its own or an input. A
trial then checks the inputs.
"""

import builtins
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from hp_modules._core.dependencies import beneath_kernel, package_of
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import globals_in, wrapped_by
from hp_modules._core.reads import Absent, Place, Read, is_constant
from hp_modules._recognition.bytecode import Known, Lookup, assigned_in, walk
from hp_modules._recognition.pure_calls import is_pure_attribute, is_pure_callable
from hp_modules._recognition.structure import qualified_name, weight_shapes

# The decorators in these files rename a keyword, or choose among kernels that compute the same.
_PLAIN_DECORATORS = (
    "transformers.integrations.hub_kernels",
    "transformers.integrations.moe",
    "transformers.utils.deprecation",
)
_AUTOCAST = "maybe_autocast"
_ACTIVATION_TABLE = "transformers.activations.ClassInstantier"
# An object with any other special method could run code, or give up a list, where the walk does not see it.
_PLAIN_SPECIAL_METHODS = ("__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__replace__")


class _Method(NamedTuple):
    function: Any
    receiver: Known


class _Super(NamedTuple):
    classes: tuple[type, ...]
    receiver: Known


class _Called:
    """Stands for a child that the fused forward calls too, and that may therefore be anything."""


class Purity:
    """One analysis. Its methods raise `LeftAlone` at the first thing that is not pure, and `reads` grows as they go."""

    def __init__(self, module: nn.Module | None) -> None:
        self.reads: dict[Read, None] = {}
        self.module = Known(module, Place(), "self")
        self.called: Mapping[str, tuple[int, int]] = {}  # the children that stay black boxes, and their widths
        self.contexts: list[object] = []  # what a `with` block may enter
        self.computes_in_fp32 = False  # whether the fused operator does, whatever autocast says
        self._takes_device_type = False
        self._walked: set[object] = set()
        self._escaped: dict[int, Known] = {}  # the objects that may be in the code's variables
        self._names: dict[str, None] = {}  # the attributes that it takes from its variables

    @property
    def allows_with(self) -> bool:
        return bool(self.contexts)

    def method(self, name: str) -> None:
        """Analyse a method of the module."""
        if known := self.attribute(self.module, name):
            self.use(known)

    def function(self, function: object, arguments: Mapping[str, object] | None = None) -> None:
        """Analyse a function that takes the module, if there is one, first. `arguments` are constants that it gets."""
        inner = beneath_kernel(function)
        if isinstance(inner, FunctionType):
            self._function(inner, None if self.module.value is None else self.module, arguments or {})
        else:
            self.use(Known(inner, Place.at(inner), getattr(inner, "__name__", type(inner).__name__)))

    def read(self, place: Place | None, value: object, name: str) -> Known:
        if place is None:
            return Known(value, None, name)
        read = Read.of(place, value)
        self.reads[read] = None
        return Known(value, Place.at(value) if read.test.startswith("is") else place, name)

    def _require(self, place: Place | None, test: str, expected: Any = None, kind: type | None = None) -> None:
        if place is not None:
            self.reads[Read(place, test, expected, kind)] = None

    def _function(self, function: FunctionType, receiver: Known | None, arguments: Mapping[str, object]) -> None:
        while function.__globals__.get("__name__") in _PLAIN_DECORATORS and wrapped_by(function) is not None:
            function = beneath_kernel(wrapped_by(function))
        key, code = (function, receiver and id(receiver.value)), function.__code__
        if key in self._walked or is_pure_callable(function):
            return
        self._walked.add(key)
        if _is_torchs_machinery(function):
            raise LeftAlone(f"it runs {function.__qualname__} through torch, which may have other effects")
        if outer := sorted(assigned_in(code) & {*code.co_freevars}):
            raise LeftAlone(f"its {code.co_name} assigns the outer variable {outer[0]}")
        # Transformers turns autocast off with this helper, which takes the type of the input's device.
        if self.computes_in_fp32 and _is_transformers(function) and _AUTOCAST in globals_in(code):
            self.contexts.append(sys.modules["transformers.utils.generic"].maybe_autocast)
            self._takes_device_type = True
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            self.read(Place.at(function).then("attribute", attribute), getattr(function, attribute), attribute)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.use(Known(default, Place.at(default), f"a default of {code.co_name}"))
        given = {name: Known(value) for name, value in arguments.items() if name not in assigned_in(code)}
        if receiver is not None and code.co_argcount and code.co_varnames[0] not in assigned_in(code):
            given |= {code.co_varnames[0]: receiver, "super": receiver}
        elif receiver is not None:
            self._escape(receiver)
        walk(code, self, functools.partial(self._global, function), functools.partial(self._variable, function, given))

    def _global(self, function: FunctionType, name: str) -> Known:
        known = self.read(
            Place.at(function.__globals__).then("item", name), function.__globals__.get(name, Absent), name
        )
        return Known(getattr(builtins, name, Absent), None, name) if known.value is Absent else known

    def _variable(self, function: FunctionType, given: Mapping[str, Known], name: str) -> Known | None:
        if name not in function.__code__.co_freevars:
            return given.get(name)
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        try:
            value = cell.cell_contents
        except ValueError:
            raise LeftAlone(f"it reads {name}, which has no value yet") from None
        _require_shareable(value, name)
        return self.read(Place.at(cell).then("attribute", "cell_contents"), value, name)

    def attribute(self, holder: Known, name: str) -> Known | None:
        value, path = holder.value, f"{holder.name}.{name}"
        if isinstance(value, _Super):
            return self._inherited(value, name)
        if value is _Called:
            raise LeftAlone(f"it reads {path}, and so does more than call that layer")
        if is_constant(value):
            self.unknown_attribute(name, is_called=True)
            return None
        if isinstance(value, (list, dict, set, Tensor, _Method)) or name.startswith("__"):
            raise LeftAlone(f"it uses {path}, which a guard cannot follow")
        if isinstance(value, nn.Module):
            _require_shareable(value if holder.place and holder.place.root else None, holder.name)
            if name == "training" or name in weight_shapes(value):  # Trials vary these, and each call reads them.
                return None
        if not isinstance(value, (type, ModuleType)):
            defined = next((vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind)), None)
            if isinstance(defined, property) and not _is_transformers(defined.fget):
                self._property(holder, name, defined)
                return None
            if isinstance(defined, FunctionType) and (name == "forward" or name not in getattr(value, "__dict__", ())):
                return self._method(holder, name)
            _require_plain_lookup(holder, name, defined)
        return self._stored(holder, name, getattr(value, name, Absent))

    def _stored(self, holder: Known, name: str, value: object) -> Known:
        place, path = holder.place and holder.place.then("attribute", name), f"{holder.name}.{name}"
        if holder.place == Place() and name in self.called:
            self._require(place, "is module")
            return Known(_Called, None, path)
        if (
            isinstance(value, MethodType)
            and value.__self__ is holder.value
            and isinstance(value.__func__, FunctionType)
        ):
            self._require(place, "is bound")
            self.read(place and place.then("attribute", "__func__"), value.__func__, path)
            return Known(_Method(value.__func__, holder), None, path)
        is_child = isinstance(holder.value, nn.Module) and holder.value._modules.get(name) is value
        known = self.read(place, value, path)
        if _is_patch_of_torch(holder.value, name, value):
            raise LeftAlone(f"something else has patched {path}")
        _require_shareable(None if is_child else value, path)
        return known

    def _class_of(self, holder: Known) -> Place:
        return Place.at(type(holder.value)) if holder.place is None else holder.place.then("type")

    def _method(self, holder: Known, name: str) -> Known:
        """A forward that was given to the instance is for the fused forward to notice, as hooks are."""
        function = getattr(type(holder.value), name)
        self.read(self._class_of(holder).then("attribute", name), function, name)
        if name != "forward" and holder.place is not None and hasattr(holder.value, "__dict__"):
            self._require(holder.place, "lacks", name)
        return Known(_Method(function, holder), None, f"{holder.name}.{name}")

    def _property(self, holder: Known, name: str, defined: Any) -> None:
        self.read(Place.at(type(holder.value)).then("attribute", name).then("attribute", "fget"), defined.fget, name)
        if not isinstance(defined.fget, FunctionType):
            raise LeftAlone(f"it reads {holder.name}.{name}, which a guard cannot follow")
        self._function(defined.fget, holder, {})

    def _inherited(self, parent: _Super, name: str) -> Known:
        for kind in parent.classes:
            self.read(Place.at(kind).then("attribute", name), getattr(kind, name, Absent), name)
            if isinstance(vars(kind).get(name), FunctionType):
                return Known(_Method(vars(kind)[name], parent.receiver), None, f"super().{name}")
        raise LeftAlone(f"it reads super().{name}, which is not a method")

    def item(self, holder: Known, key: Known) -> Known | None:
        table, path = holder.value, f"{holder.name}[{key.value!r}]" if is_constant(key.value) else ""
        is_activations = qualified_name(type(table)) == _ACTIVATION_TABLE
        if type(key.value) in (str, int) and (type(table) is dict or is_activations):
            entry = self.read(holder.place and holder.place.then("item", key.value), table.get(key.value, Absent), path)
            _require_shareable(entry.value, path)
            # That table makes a new module at each lookup.
            return Known(table[key.value], None, path) if is_activations and entry.value is not Absent else entry
        if type(key.value) is int and type(table) is list and is_constant(tuple(table)):
            self._require(holder.place, "has items", tuple(table))
        else:
            self.use(holder)
            self.use(key)
        return None

    def keywords(self, known: Known) -> None:
        if type(known.value) is dict and is_constant(tuple(known.value.items())):
            self._require(known.place, "has pairs", tuple(known.value.items()), dict)
        else:
            self.use(known)

    def call(self, callee: Known, arguments: Sequence[Known], variable: Lookup) -> list[Known] | None:
        if callee.value is super:
            kind, receiver = arguments if len(arguments) == 2 else (variable("__class__"), variable("super"))
            if kind is None or receiver is None or kind.value not in type(receiver.value).__mro__:
                return None
            classes = type(receiver.value).__mro__
            return [Known(_Super(classes[classes.index(kind.value) + 1 :], receiver), None, "super()")]
        is_lookup = callee.value is getattr or callee.value is hasattr
        if not is_lookup or len(arguments) < 2 or type(arguments[1].value) is not str:
            return None
        found = self.attribute(arguments[0], arguments[1].value)
        if found is None:
            for default in arguments[2:]:
                self.use(default)
            return []
        if callee.value is hasattr:
            return [Known(found.value is not Absent)]
        return [arguments[2] if found.value is Absent and len(arguments) > 2 else found]

    def use(self, known: Known) -> None:
        value = beneath_kernel(known.value)
        if (
            is_constant(value)
            or is_pure_callable(value)
            or any(value is each for each in (Absent, _Called, *self.contexts))
        ):
            return
        if isinstance(value, _Method):
            self._function(value.function, value.receiver, {})
        elif isinstance(value, FunctionType):
            self._function(value, None, {})
        elif type(value) is functools.partial and is_constant((*value.args, *value.keywords.values())):
            func, args, keywords = (
                known.place and known.place.then("attribute", name) for name in ("func", "args", "keywords")
            )
            self._require(args, "has items", value.args)
            self._require(keywords, "has pairs", tuple(value.keywords.items()), dict)
            self.use(self.read(func, value.func, known.name))
        elif isinstance(value, nn.Module) and not hasattr(type(value), "__iter__"):
            self._escape(known)
            if value is not self.module.value:
                if type(value).__call__ is not nn.Module.__call__:
                    raise LeftAlone(f"it calls {known.name}, whose class has a __call__ of its own")
                self.use(self.attribute(known, "forward") or Known(None))
        elif _is_record(value):
            self._escape(known)
        elif callable(value):
            raise LeftAlone(f"it calls {known.name}, which may have other effects")
        else:
            raise LeftAlone(f"it uses {known.name}, a {type(value).__name__} that a guard cannot follow")

    def _escape(self, known: Known) -> None:
        if id(known.value) not in self._escaped:
            self._escaped[id(known.value)] = known
            for name in list(self._names):
                self._may_take(known, name)

    def unknown_attribute(self, name: str, is_called: bool) -> None:
        """The attribute may be that of a tensor, or of any object that has reached a variable."""
        if not is_pure_attribute(name, is_called or self._takes_device_type):
            raise LeftAlone(f"it uses .{name}, whose effect a trial cannot show")
        if name not in self._names:
            self._names[name] = None
            for known in list(self._escaped.values()):
                self._may_take(known, name)

    def _may_take(self, holder: Known, name: str) -> None:
        value = holder.value
        if hasattr(Tensor, name) and hasattr(nn.Module, name):  # This is a cast, such as `to`.
            return
        tables = (value._parameters, value._buffers, value._modules) if isinstance(value, nn.Module) else ()
        is_there = any(name in table for table in (*tables, getattr(value, "attribute_map", ())))
        is_there = is_there or inspect.getattr_static(value, name, Absent) is not Absent
        if is_there and (known := self.attribute(holder, name)):
            self.use(known)


def _is_transformers(function: object) -> bool:
    return isinstance(function, FunctionType) and package_of(function) == "transformers"


def _is_torchs_machinery(function: FunctionType) -> bool:
    """Whether this is torch's, and not a layer's forward. A decorator's wrapper has the name of what it wraps."""
    return package_of(function) == "torch" and function.__code__.co_name != "forward"


def _is_patch_of_torch(holder: object, name: str, value: object) -> bool:
    """A trial's reference would call such a patch too, and so would agree with the code, but a kernel would not."""
    if not isinstance(holder, ModuleType) or holder.__name__.partition(".")[0] != "torch":
        return False
    if isinstance(value, BuiltinFunctionType):
        return not value.__name__.replace("_", "").endswith(name.replace("_", ""))
    if isinstance(value, FunctionType):
        return package_of(value) != "torch" or value.__name__ != name
    return isinstance(value, functools.partial)


def _require_shareable(value: object, name: str) -> None:
    """A trial has copies of a module's children alone. It would run any other module with its real weights."""
    if isinstance(beneath_kernel(value), nn.Module):
        raise LeftAlone(f"it uses {name}, a module that is not its child")


def _require_plain_lookup(holder: Known, name: str, defined: object) -> None:
    """Reading the attribute must run no code but Python's, torch's and Transformers'."""
    kind = type(holder.value)
    getters = [getattr(kind, "__getattr__", None), kind.__getattribute__, getattr(type(defined), "__get__", None)]
    for getter in () if isinstance(defined, FunctionType) else getters:
        if isinstance(getter, FunctionType) and package_of(getter) not in ("torch", "transformers", "hp_modules"):
            raise LeftAlone(f"it reads {holder.name}.{name}, which a guard cannot follow")


def _is_record(value: object) -> bool:
    """Whether this is a config or another object of which code can use only the attributes."""
    kinds = type(value).__mro__[:-1]
    if type(value) is SimpleNamespace or any(kind.__module__ == "transformers.configuration_utils" for kind in kinds):
        return True
    special = {name for kind in kinds for name, item in vars(kind).items() if name[:2] == "__" and callable(item)}
    return bool(kinds) and special <= {*_PLAIN_SPECIAL_METHODS}
