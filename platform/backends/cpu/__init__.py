"""The C back end: kernels for x86-64 and aarch64 whose results do not depend on the batch. Start at `model.py`."""

from outrider.platform.core.capabilities import Capability

CAPABILITIES = {
    Capability.SKIP_SUBLAYERS,
    Capability.ATTENTION_WEIGHTS,
    Capability.KV_EXCHANGE,
    Capability.EDITABLE_KV,
    Capability.TENSOR_PARALLEL,
    Capability.QUANTIZATION,
    Capability.PACKED_WEIGHTS,
    Capability.BATCH_INVARIANCE,
    Capability.TRIM_VOCABULARY,
}
