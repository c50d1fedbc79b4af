"""These tests run on a card if there is one, and otherwise in Triton's interpreter.

Triton chooses as each kernel is defined, its own included. So conftest.py imports this before any test is collected.
"""

import os
from contextlib import suppress

import torch


def _patch_the_language_once_for_each_launch():
    """The interpreter patches Triton's language anew at each call within a kernel, which takes a third of its time."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*args, **settings):
        patched.clear()
        return launch(*args, **settings)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and "TRITON_INTERPRET" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        import triton

        triton.knobs.runtime.interpret = True
        _patch_the_language_once_for_each_launch()
    del os.environ["TRITON_INTERPRET"]  # the processes that tests start are to be as a user's are
