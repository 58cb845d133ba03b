"""Where the caller's buffers and tensors lie."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorway import _native, buffers

if TYPE_CHECKING:
    import torch


class Pinned:
    """Keeps pieces of memory alive and in place. One that is not contiguous is copied, unless it is `writable`."""

    def __init__(self, pieces: Sequence[buffers.Value], *, writable: bool) -> None:
        tensors: list[torch.Tensor] = []

        def adapt(piece: buffers.Value, writable: bool) -> object:
            if not (buffers.is_tensor(piece) and piece.is_cuda):
                return buffers.adapt(piece, writable)
            tensors.append(tensor := buffers.plain_tensor(piece, writable))
            # Only its address is ever taken.
            return _native.view_address(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else bytearray()

        self._batch = _native.Batch(b"", [b""], [pieces], writable, adapt)
        self._tensors = tensors
        self.spans = self._batch.spans()
        self.size = sum([size for _, size in self.spans])
        self.on_gpu = sorted(tensor.data_ptr() for tensor in tensors if tensor.nbytes)

    def await_kernels(self) -> None:
        """UCX knows nothing of torch's streams."""
        for device in {tensor.device for tensor in self._tensors}:
            import torch

            torch.cuda.current_stream(device).synchronize()
