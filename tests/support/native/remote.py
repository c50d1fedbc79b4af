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

    def run(self, model, work, instruction_set):
        image = _Image(model, work)
        self._add_model(image, model)
        _add_pass(image, model, work)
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
        image.follow(model, "ops", model.op_count * sizeof(c.OpStruct))
        owners = [(model, "cache"), (model, "frequencies")]
        owners += [(model.ops[i], field) for i in range(model.op_count) for field in ("weight", "extra")]
        for owner, field in owners:
            image.follow(owner, field, self._sizes.get(getattr(owner, field)))


def _add_pass(image, model, work):
    for field, count in (("positions", work.rows), ("slots", work.rows), ("wanted", work.wanted_count)):
        image.follow(work, field, 4 * count)
    for buffer, rows in enumerate([work.rows] * (c.BUFFERS - 1) + [work.wanted_count]):
        image.follow(work, "buffers", 4 * rows * model.strides[buffer], buffer)
    image.follow(work, "segments", work.segment_count * sizeof(c.SegmentStruct))
    for segment in work.segments[: work.segment_count]:
        image.follow(segment, "keys", 4 * segment.key_count)
        image.follow(segment, "mask", segment.rows * segment.masked)
    image.follow(work, "draws", work.wanted_count * sizeof(c.SamplingStruct))
    for draw in work.draws[: work.wanted_count]:
        image.follow(draw, "edit_ids", 4 * draw.edit_count)
        image.follow(draw, "edits", 12 * draw.edit_count)
        image.follow(draw, "allowed", 4 * -(-draw.vocabulary // 32))
        image.follow(draw, "ids", 4 * (draw.choices + draw.alternatives))
        image.follow(draw, "values", 4 * (draw.choices + draw.alternatives + 1))
    image.follow(work, "taps", 8 * (model.layers + 1))
    for layer in range(model.layers + 1 if work.taps else 0):
        image.follow_address(addressof(work.taps.contents) + 8 * layer, 4 * work.rows * model.widths[0])


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)
