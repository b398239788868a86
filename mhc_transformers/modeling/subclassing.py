"""Classes made at run time from one of our mixins and a family's native class.

Inheriting from the native class keeps all that is particular to a family: its masks, caches, losses and overrides.
"""

from typing import Any

from .plan import UnsupportedModelError

_combined: dict[tuple[type, type, type], type] = {}


def get_mixed_class(mixin: type, native: type, named_after: type) -> type:
    """A subclass of both, under the name and module of `named_after`.

    Transformers finds output recorders, weight conversions and `_no_split_modules` by a class's name and module.
    """

    def __reduce_ex__(self: Any, protocol: int) -> tuple:  # pickle can't find this class by its name
        return _create_instance, (describe_class(type(self)),), self.__getstate__()

    key = (mixin, native, named_after)
    if key not in _combined:
        namespace = {"__module__": named_after.__module__, "__reduce_ex__": __reduce_ex__, "made_from": key}
        namespace["native_class"] = getattr(native, "native_class", native)
        # Transformers keeps what a class records under its `str`, so two families' classes must not share one.
        family = "" if named_after is native else f"[{native.__name__}]"
        namespace["__qualname__"] = named_after.__qualname__ + family
        _combined[key] = type(named_after.__name__, (mixin, native), namespace)
    return _combined[key]


def describe_class(cls: type) -> Any:
    return tuple(map(describe_class, vars(cls)["made_from"])) if "made_from" in vars(cls) else cls


def _restore_class(steps: Any) -> Any:
    return get_mixed_class(*map(_restore_class, steps)) if isinstance(steps, tuple) else steps


def _create_instance(steps: tuple) -> Any:
    return object.__new__(_restore_class(steps))


def add_mixin(module: Any, mixin: type, **attributes: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = get_mixed_class(mixin, type(module), type(module))
        if "_old_forward" in vars(module):  # a device map's wrapper holds the method of the old class
            module._old_forward = type(module).forward.__get__(module)
    vars(module).update(attributes)


def require_unpatched(modules: list[Any]) -> None:
    """Raise UnsupportedModelError if a new class would not change what one of `modules` runs."""
    for module in modules:
        if "forward" in vars(module) and "_old_forward" not in vars(module):
            raise UnsupportedModelError(f"A {type(module).__name__} is patched already. Call apply_kernels first.")
