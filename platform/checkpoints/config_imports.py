"""Keeps transformers' modelling code out of a process that only reads configs and tokenizers.

Llama's config imports transformers' validators, and they import its table of activation functions. That table brings in
900 modules, among them sympy and torch's distributed tensors, and takes a fifth of a command's start.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

_ACTIVATIONS = "transformers.activations"


class _LazyActivations(Mapping[str, Any]):
    """transformers' `ACT2FN`, imported when it is first read."""

    @property
    def _table(self) -> Mapping[str, Any]:
        return importlib.import_module(_ACTIVATIONS).ACT2FN

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


@cache
def import_config_validators() -> None:
    """Imports transformers' validators with a table of activation functions that loads only if one of them uses it."""
    placeholder = ModuleType(_ACTIVATIONS)
    vars(placeholder)["ACT2FN"] = _LazyActivations()
    if sys.modules.setdefault(_ACTIVATIONS, placeholder) is placeholder:
        try:
            with suppress(ImportError):  # in a version whose validators need more, a config imports them as usual
                importlib.import_module("transformers.utils.type_validators")
        finally:
            del sys.modules[_ACTIVATIONS]
