"""The small networks that run beside a model, one input at a time.

The one file of a small network that `outrider train` wrote, for a method's option to name.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.files import refuse_newer_version

Floats = NDArray[np.float32]


def mlp_forward(layers: Sequence[tuple[Floats, Floats]], values: Floats) -> Floats:
    """Each layer is a matrix and a bias, and a ReLU lies between each two."""
    for index, (matrix, bias) in enumerate(layers):
        # einsum stays on this thread, where a matrix product would wake those of BLAS.
        values = np.einsum("oi,i->o", matrix, np.maximum(values, 0) if index else values) + bias
    return values


class PredictorFile:
    def __init__(self, name: str, file_name: str, marks: Mapping[str, str], what: str, kind: str) -> None:
        """`name` is the file or its folder, and `marks` the metadata that it must have, with the `version`.

        Messages call it a `what`, which that `kind` of training makes.
        """
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
        self._path, self._kind = path / file_name if path.is_dir() else path, kind
        if not self._path.is_file():
            raise self.error(f"There is no {what} at {self._path}")
        try:
            with safe_open(self._path, "np") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                self._check(marks, what)
                self.tensors: dict[str, Floats] = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, TypeError) as error:  # the last, for a type that numpy lacks
            raise self.error(f"{self._path} is cut short or damaged ({first_line(error)})") from None

    def layers(self, shapes: Mapping[str, Sequence[int]]) -> list[tuple[Floats, Floats]]:
        """`shapes` has all its tensors, in order: each layer's matrix, and then that layer's bias."""
        for key in sorted(shapes.keys() | self.tensors.keys()):
            if key not in shapes or key not in self.tensors or self.tensors[key].shape != tuple(shapes[key]):
                raise self.error(f"Tensor {key} of {self._path} is missing, unknown or misshapen")
        arrays = [self.tensors[key].astype(np.float32) for key in shapes]
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def error(self, fault: str) -> InputError:
        return InputError(f"{fault}. Make one: outrider train {self._kind}.")

    def _check(self, marks: Mapping[str, str], what: str) -> None:
        if any(self.metadata.get(key) != mark for key, mark in marks.items() if key != "version"):
            raise self.error(f"{self._path} is not a {what} for {self._kind}")
        refuse_newer_version(self._path, version := self.metadata.get("version"), int(marks["version"]))
        if version != marks["version"]:
            raise self.error(f"{self._path} has format version {version}, and this outrider reads {marks['version']}")
