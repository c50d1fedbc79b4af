"""Copies between the host and a device, for which the host does not wait."""

from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor


def copy_to_device_async(values: NDArray, device: torch.device | str) -> Tensor:
    """On a GPU the values go through pinned memory. A copy from other memory would wait for all the queued work."""
    tensor = torch.from_numpy(values)
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host_async(results: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host, and returns a function that waits for the copy and returns it."""
    copy = torch.empty(len(results), dtype=results.dtype, pin_memory=results.is_cuda)
    copy.copy_(results, non_blocking=True)
    until_copied = record_event(results)

    def fetch() -> Tensor:
        until_copied()
        return copy

    return fetch


def record_event(tensor: Tensor) -> Callable[[], None]:
    """Returns a function that waits until the tensor's device has done all the work that is queued now."""
    return torch.cuda.current_stream().record_event().synchronize if tensor.is_cuda else lambda: None
