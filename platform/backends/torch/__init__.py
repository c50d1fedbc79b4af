"""The torch back end, which is the reference for the others and runs on any torch device. Start at `model.py`."""

from outrider.platform.core.capabilities import Capability

CAPABILITIES = {
    Capability.SKIP_SUBLAYERS,
    Capability.ATTENTION_WEIGHTS,
    Capability.KV_EXCHANGE,
    Capability.EDITABLE_KV,
    Capability.TENSOR_PARALLEL,
    Capability.QUANTIZATION,
    Capability.TRIM_VOCABULARY,
}
