"""Removing repeated work from Triton's interpreter, for the tests and the byte counts. No result changes."""

import dataclasses
from functools import cache
from typing import Any


@cache
def speed_up_interpreter() -> None:
    """Have a launch patch `triton.language` once for each module, where it would for each call of a device function.

    Also turn off the integer overflow checks, whose results the interpreter computes and, without `debug`, ignores.
    """
    from triton.runtime import interpreter

    patch_language, launch, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set[int]()

    def patch_language_once(function: Any) -> Any:
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        return patch_language(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
