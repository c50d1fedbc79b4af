"""Runs a C model's passes in another program: a sanitised build, or one for another processor."""

import ctypes
import os
import struct
import subprocess
from ctypes import addressof, sizeof
from pathlib import Path

from outrider.platform.backends.cpu import bindings as c

DRIVER = Path(__file__).with_name("driver.c")
EMULATION = Path(__file__).with_name("avx512_emulation.h")


def run_in(model, command, instruction_set):
    """From now on the model's passes go to `command`, a build of driver.c."""
    model._library, model._instruction_set = _Remote(model, command), instruction_set
    return model


class _Image:
    """Blocks of this process's memory, and the pointers between them."""

    def __init__(self, *roots):
        self.blocks = [(addressof(root), sizeof(root)) for root in roots]
        self.pointers = []

    def follow(self, owner, field, size, index=0):
        place = addressof(owner) + getattr(type(owner), field).offset + 8 * index
        self.follow_address(place, size)

    def follow_address(self, place, size):
        if target := ctypes.c_void_p.from_address(place).value:
            holder = next(i for i, (start, length) in enumerate(self.blocks) if start <= place < start + length)
            self.pointers.append((holder, place - self.blocks[holder][0], len(self.blocks)))
            self.blocks.append((target, size))

    def dump(self):
        blocks = [_numbers(size) + ctypes.string_at(start, size) for start, size in self.blocks]
        pointers = [_numbers(*pointer) for pointer in self.pointers]
        return b"".join([_numbers(len(blocks)), *blocks, _numbers(len(pointers)), *pointers])

    def restore(self, data):
        holders, at = {holder for holder, _, _ in self.pointers}, 0
        for index, (start, size) in enumerate(self.blocks):
            if index not in holders:
                ctypes.memmove(start, data[at : at + size], size)
            at += size


class _Remote:
    def __init__(self, model, command):
        self._command = command
        self._sizes = {tensor.data_ptr(): tensor.nbytes for tensor in [*model._constants, model._cache]}

    def run(self, model, forward, instruction_set):
        image = _Image(model, forward)
        self._add_model(image, model)
        _add_pass(image, model, forward)
        done = subprocess.run(
            self._command,
            input=_numbers(c.INSTRUCTION_SETS.index(instruction_set)) + image.dump(),
            capture_output=True,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
            timeout=120,
        )
        assert not done.returncode, done.stderr.decode()
        image.restore(done.stdout)

    def _add_model(self, image, model):
        image.follow(model, "ops", model.num_ops * sizeof(c.OpStruct))
        owners = [(model, "cache"), (model, "inv_freq")]
        owners += [(model.ops[i], field) for i in range(model.num_ops) for field in ("weight", "extra")]
        for owner, field in owners:
            image.follow(owner, field, self._sizes.get(getattr(owner, field)))


def _add_pass(image, model, forward):
    for field, count in (
        ("positions", forward.rows),
        ("slots", forward.rows),
        ("output_rows", forward.num_output_rows),
    ):
        image.follow(forward, field, 4 * count)
    for buffer, rows in enumerate([forward.rows] * (c.BUFFERS - 1) + [forward.num_output_rows]):
        image.follow(forward, "buffers", 4 * rows * model.strides[buffer], buffer)
    image.follow(forward, "segments", forward.num_segments * sizeof(c.SegmentStruct))
    for segment in forward.segments[: forward.num_segments]:
        image.follow(segment, "key_slots", 4 * segment.num_keys)
        image.follow(segment, "mask", segment.rows * segment.masked)
    image.follow(forward, "sampling", forward.num_output_rows * sizeof(c.SamplingStruct))
    for sampling in forward.sampling[: forward.num_output_rows]:
        image.follow(sampling, "adjusted_ids", 4 * sampling.num_adjustments)
        image.follow(sampling, "amounts", 12 * sampling.num_adjustments)
        image.follow(sampling, "token_bitmask", 4 * -(-sampling.vocab_size // 32))
        image.follow(sampling, "ids", 4 * (sampling.num_candidates + sampling.num_logprobs))
        image.follow(sampling, "values", 4 * (sampling.num_candidates + sampling.num_logprobs + 1))
    image.follow(forward, "aux_hidden_states", 8 * (model.num_layers + 1))
    for layer in range(model.num_layers + 1 if forward.aux_hidden_states else 0):
        image.follow_address(
            addressof(forward.aux_hidden_states.contents) + 8 * layer, 4 * forward.rows * model.widths[0]
        )


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)
