"""Finds the C library, or builds it, and mirrors the structures of csrc/native.h."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from outrider.platform.core.errors import InputError, unknown_name_error
from outrider.platform.core.files import atomic_path, cache_dir

INTERFACE_VERSION = 5
INSTRUCTION_SETS = ["portable", "avx2", "avx512", "avx512-vnni", "avx512-bf16"]
SOURCES = Path(__file__).with_name("csrc")
FLAGS = ["-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread", "-g0"]
PAGE, BUFFERS = 32, 7


class KernelsUnavailable(Exception):
    """The C kernels can be neither loaded nor built here."""


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class OpStruct(ctypes.Structure):
    _fields_ = _fields((c_int64, "kind source target layer window format accumulate"), (c_void_p, "weight extra"))


class ModelStruct(ctypes.Structure):
    _fields_ = _fields(
        (ctypes.POINTER(OpStruct), "ops"),
        (c_int64, "op_count layers heads kv_heads head_dim cache_dim"),
        (c_void_p, "cache frequencies"),
        (c_int64 * BUFFERS, "widths strides"),
        (c_float, "epsilon rope_scale"),
    )


class SegmentStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "first_row rows"), (c_void_p, "keys"), (c_int64, "key_count"), (c_void_p, "mask"), (c_int64, "masked")
    )


class SamplingStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "vocabulary"),
        (c_uint64, "noise_key"),
        (c_int64, "top_k"),
        (c_float, "temperature top_p min_p repetition"),
        (c_int64, "edit_count"),
        (c_void_p, "edit_ids edits allowed"),
        (c_int64, "choices alternatives"),
        (c_void_p, "ids values spread"),
    )


class PassStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "threads rows segment_count wanted_count"),
        (ctypes.POINTER(SegmentStruct), "segments"),
        (c_void_p, "positions slots wanted"),
        (ctypes.POINTER(SamplingStruct), "draws"),
        (c_void_p * BUFFERS, "buffers"),
        (ctypes.POINTER(c_void_p), "taps"),
    )


class KernelLibrary:
    def __init__(self, path: str | Path) -> None:
        self.path = path
        try:
            self._c = ctypes.CDLL(str(path))
            version = self._c.outrider_interface_version()
        except (OSError, AttributeError) as error:
            raise KernelsUnavailable(str(error)) from None
        if version != INTERFACE_VERSION:
            raise KernelsUnavailable(f"{path} was built for another version of outrider")
        self._c.outrider_run.argtypes = [ctypes.POINTER(ModelStruct), ctypes.POINTER(PassStruct), c_int]
        self._c.outrider_read.argtypes = [c_void_p, c_int64, c_int, c_int]
        self.instruction_sets = INSTRUCTION_SETS[: self._c.outrider_best_instruction_set() + 1]

    def instruction_set(self) -> str:
        """The best that this processor has, unless OUTRIDER_ISA names another."""
        chosen = os.environ.get("OUTRIDER_ISA") or self.instruction_sets[-1]
        if chosen not in self.instruction_sets:
            raise InputError(f"OUTRIDER_ISA: {unknown_name_error('instruction set', chosen, self.instruction_sets)}")
        return chosen

    def run(self, model: ModelStruct, work: PassStruct, instruction_set: str) -> None:
        _check(self._c.outrider_run(model, work, INSTRUCTION_SETS.index(instruction_set)))

    def read(self, address: int, size: int, streams: int, threads: int) -> None:
        _check(self._c.outrider_read(address, size, streams, threads))


def _check(error: int) -> None:
    if error:
        raise OSError(error, f"The C kernels could not run: {os.strerror(error)}")


@cache
def load_library() -> KernelLibrary:
    """The library that was built with the package. A checkout has none, and builds its own once, into the cache."""
    if chosen := os.environ.get("OUTRIDER_KERNELS"):
        return KernelLibrary(chosen)
    installed = importlib.util.find_spec("outrider.platform._native")
    if installed and installed.origin:
        return KernelLibrary(installed.origin)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()
    path = cache_dir() / "kernels" / f"{platform.machine()}-{digest[:16]}.so"
    if not path.exists():
        _compile_once(path)
    return KernelLibrary(path)


def _compile_once(path: Path) -> None:
    """The workers of a node start together, and one build serves them all."""
    from filelock import FileLock  # which torch brings. It is slow to import, and seldom needed

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                compile_to(path, ["-shared", "-fPIC"])
    except OSError as error:
        raise KernelsUnavailable(f"they could not be compiled: {error}") from None


def compile_to(path: Path, flags: Sequence[str], compiler: str | None = None) -> None:
    command = [*shlex.split(compiler or os.environ.get("CC") or "cc"), *FLAGS, *flags, *map(str, SOURCES.glob("*.c"))]
    try:
        with atomic_path(path) as partial:
            subprocess.run([*command, "-o", str(partial), "-lm"], check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        raise KernelsUnavailable(f"{command[0]} could not compile them {error.stderr[-500:]}".strip()) from None
    except OSError as error:
        raise KernelsUnavailable(f"they could not be compiled: {error}") from None
