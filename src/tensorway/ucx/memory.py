"""Where the caller's buffers and tensors lie."""

from collections.abc import Sequence

from tensorway import _native, buffers


class Pinned:
    """Keeps pieces of memory alive and in place. One that is not contiguous is copied, unless it is `writable`."""

    def __init__(self, pieces: Sequence[buffers.Value], *, writable: bool) -> None:
        self._batch = _native.Batch(b"", [b""], [pieces], writable, buffers.adapt)
        self.spans = self._batch.spans()
        self.size = sum([size for _, size in self.spans])
        gpu_pieces = memoryview(self._batch.gpu_pieces()).cast("q")
        self.on_gpu, self._devices = sorted(gpu_pieces[1::4]), set(gpu_pieces[3::4])

    def synchronize(self) -> None:
        """UCX knows nothing of torch's streams."""
        for device in self._devices:
            import torch

            torch.cuda.current_stream(device).synchronize()
