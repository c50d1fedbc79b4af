"""Each kernel against its reference, and the matrix product's formats."""

from dataclasses import replace

import pytest
import torch

from tests.gpu import DEVICE

pytest.importorskip("triton")

from outrider.platform.backends.quantization import fake_quantize, quantize
from outrider.platform.backends.triton.kernels import packed_weight
from outrider.platform.backends.triton.kernels.example_inputs import ExampleInputs
from outrider.platform.backends.triton.kernels.matmul import grouped_matmul, matmul
from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight
from outrider.platform.backends.triton.kernels.recurrent import delta_rule
from outrider.platform.backends.triton.kernels.registry import KERNELS
from outrider.platform.backends.triton.kernels.routing import Routing, route
from outrider.platform.checkpoints.quantization.fp8 import fp8_weight
from outrider.platform.weights.base import dequantize
from outrider.platform.weights.fp8 import Fp8Weight


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_its_reference(name):
    KERNELS[name].check(ExampleInputs(DEVICE, torch.bfloat16))


@pytest.mark.parametrize("name", ["norm", "rope_store", "act_and_mul", "softcap", "causal_conv", "delta_rule"])
def test_a_row_kernel_equals_its_reference_closely_in_float32(name):
    KERNELS[name].check(ExampleInputs(DEVICE, torch.float32))


@pytest.mark.parametrize("name", KERNELS)
def test_the_comparison_notices_a_kernel_that_does_nothing(name):
    with pytest.raises(AssertionError):
        replace(KERNELS[name], launch=lambda *arguments: None).check(ExampleInputs(DEVICE, torch.bfloat16))


@pytest.mark.parametrize(
    ("kind", "rows", "inputs"), [("int8", 70, 100), ("int5", 3, 100), ("int4", 2, 601), ("int4", 17, 100)]
)
def test_a_quantised_product_uses_the_weights_that_the_cpu_does(kind, rows, inputs):
    examples = ExampleInputs(DEVICE, torch.float32)
    x, values, wide = examples.normal(rows, inputs), examples.normal(50, inputs), torch.zeros(rows, 60, device=DEVICE)
    weight = PackedWeight.pack(values, DEVICE, torch.float32, quantization=kind)
    for _ in range(2):  # the second launch needs the counters that the first reset
        matmul(x, weight, wide[:, :50], accumulate=True)
    torch.testing.assert_close(wide[:, :50], 2 * x @ fake_quantize(values, kind).T, rtol=1e-4, atol=1e-3)
    assert not wide[:, 50:].any()


@pytest.mark.parametrize("stored", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_a_weight_is_quantised_a_few_rows_at_a_time(stored, monkeypatch):
    examples, sizes = ExampleInputs("cpu", torch.float32), []
    values = examples.normal(50, 128).to(stored)
    source = values if stored == torch.float32 else Fp8Weight(values, examples.normal(50, 1))
    monkeypatch.setattr(packed_weight, "_PACKED_AT_ONCE", 16 * 128)
    monkeypatch.setattr(packed_weight, "quantize", lambda rows, kind: sizes.append(len(rows)) or quantize(rows, kind))
    weight = PackedWeight.pack(source, "cpu", torch.float32, quantization="int4")
    assert torch.equal(weight.dense(), fake_quantize(dequantize(source), "int4"))
    assert sizes == [16, 16, 16, 2]


@pytest.mark.parametrize("block", [(130, 256), (1, 256), (128, 128), (1, 16)], ids=str)
def test_an_fp8_product_takes_scales_for_a_tensor_a_channel_or_a_block(block):
    examples = ExampleInputs("cpu", torch.float32)
    values, x = examples.normal(130, 256).to(torch.float8_e4m3fn), examples.normal(2, 256)
    weight = fp8_weight(values, examples.normal(-(-130 // block[0]), 256 // block[1]), block)
    out = torch.empty(2, 130, device=DEVICE)
    matmul(x.to(DEVICE), PackedWeight.pack(weight, DEVICE, torch.float32), out)
    torch.testing.assert_close(out.cpu(), x @ weight.dequantize().T, rtol=1e-4, atol=1e-3)


def test_every_fp8_number_is_decoded_exactly():
    values = torch.tensor([bits for bits in range(256) if bits & 127 != 127], dtype=torch.uint8)
    values = values.view(torch.float8_e4m3fn)[:, None]
    out = torch.empty(1, 254, device=DEVICE)
    matmul(
        out.new_ones(1, 1).half(), PackedWeight.pack(Fp8Weight(values, torch.ones(254, 1)), DEVICE, torch.float16), out
    )
    assert torch.equal(out.cpu(), values.float().T)


@pytest.mark.usefixtures("ordered_dot")
def test_an_invariant_product_gives_a_row_the_same_bits_in_any_batch():
    examples = ExampleInputs(DEVICE, torch.float16)
    x, weight = examples.normal(70, 1024), PackedWeight.pack(examples.normal(32, 1024), DEVICE, torch.float16)

    def product(rows, invariant):
        out = torch.empty(len(rows), 32, device=DEVICE)
        matmul(rows, weight, out, invariant=invariant)
        return out

    assert torch.equal(product(x, True)[37], product(x[37:38], True)[0])
    assert not torch.equal(product(x, False)[37], product(x[37:38], False)[0])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_a_wide_product_equals_its_reference(biased, accumulate):
    examples = ExampleInputs(DEVICE, torch.float32)
    bias = examples.normal(24) if biased else None
    weight = PackedWeight.pack(examples.normal(24, 40), DEVICE, torch.float32, bias=bias)
    KERNELS["matmul"].compare(examples.normal(19, 40), weight, examples.normal(19, 32)[:, :24], accumulate, False, 0.5)


@pytest.mark.usefixtures("ordered_dot")
def test_an_invariant_grouped_product_gives_a_row_the_same_bits_in_any_batch():
    examples = ExampleInputs(DEVICE, torch.float16)
    x, weight = examples.normal(40, 128), PackedWeight.stack([examples.weight("dense", 16, 128) for _ in range(2)])

    def product(rows):
        out = torch.zeros(len(rows), 16, device=DEVICE)
        grouped_matmul(rows, weight, out, examples.row_groups(len(rows), 1, 2), invariant=True)
        return out

    assert torch.equal(product(x)[37], product(x[37:39])[0]) and product(x[37:39])[0].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_router_logits_that_are_not_finite_still_choose_distinct_experts():
    """`group_rows` has room for a row only once in each expert's members."""
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [0, torch.inf, torch.nan, -torch.inf, 1]], device=DEVICE)
    choices = torch.full((3, 4), -7, dtype=torch.int32, device=DEVICE)
    route(logits, choices.new_zeros(3), Routing(), choices, weights := torch.zeros(3, 4, device=DEVICE))
    assert choices.tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 4, 0]] and weights.isnan().all()


def test_a_scan_without_saves_leaves_the_snapshots_alone():
    [(*inputs, snapshots, batch, out, op)] = ExampleInputs(DEVICE, torch.float32).delta_rule()
    before = snapshots.clone()
    with batch.without_saves():
        delta_rule(*inputs, snapshots, batch, out, op)
    assert torch.equal(snapshots, before)
    delta_rule(*inputs, snapshots, batch, out, op)
    assert [torch.equal(*pair) for pair in zip(snapshots, before, strict=True)] == [False, True, False]
