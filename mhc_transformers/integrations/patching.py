"""Replacing a library's functions, and showing it a converted model as its source."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


def wrap_function(owner: Any, name: str, wrapper: Callable) -> None:
    """Replace a class's or a module's function with `wrapper`, which gets the original first.

    Wherever the library has imported that function under its name, it is replaced too.
    """
    if not hasattr(owner, name):
        raise ImportError(f"mhc-transformers needs {owner.__name__}.{name}, which this version lacks. Upgrade it.")
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    if not isinstance(owner, ModuleType):
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
        return
    library = owner.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == library and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, wrapped)


class PatchingFinder:
    """An import finder that finds nothing itself. It patches each matching module once that module has run.

    Attributes:
        patches: By a pattern of module names, the name of the module whose `patch_library` is called.
    """

    def __init__(self) -> None:
        self.patches: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (patch := next((patch for pattern, patch in self.patches.items() if re.fullmatch(pattern, name)), None)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module
            loader.exec_module = lambda module: (
                execute(module),
                module.__name__ == name and import_module(patch).patch_library(module),
            )
        return spec


FINDER = PatchingFinder()


def patch_after_import(pattern: str, patch: str) -> None:
    """Call `patch_library` of the module named `patch` on each module that matches `pattern`, now or later."""
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
    FINDER.patches[pattern] = patch
    for name, module in list(sys.modules.items()):
        if module is not None and re.fullmatch(pattern, name):
            import_module(patch).patch_library(module)


@contextmanager
def set_temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute that `owner` lacked is None afterwards."""
    original = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def is_converted(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "mhc"


@contextmanager
def use_source_config(model: Any) -> Iterator[None]:
    """For a while, a converted model has its source's config."""
    if not is_converted(model):
        yield
        return
    config, model.config = model.config, model.config.source_config
    try:
        yield
    finally:
        model.config = config
