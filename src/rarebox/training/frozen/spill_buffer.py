"""A list of tensors that spills to a temporary file, so that memory stays bounded."""

import tempfile
from types import TracebackType

import torch
from safetensors.torch import load, save
from torch import Tensor

from rarebox.errors import RareboxError

MEMORY_BYTES = 1_000_000_000


class SpillBuffer:
    """A list of named tensors. The first ones stay on the device, and the rest go to a file that has no name."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.free_bytes = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else MEMORY_BYTES
        self.items: list[dict[str, Tensor] | tuple[int, int]] = []

    def __enter__(self) -> "SpillBuffer":
        self.file = tempfile.TemporaryFile()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.items.clear()
        self.file.close()

    def append(self, tensors: dict[str, Tensor]) -> None:
        """Add an item at the end."""
        self.free_bytes -= sum(tensor.nbytes for tensor in tensors.values())
        if self.free_bytes >= 0:
            self.items.append(tensors)
            return
        try:
            self.items.append((self.file.seek(0, 2), self.file.write(save(tensors))))
            self.file.flush()
        except OSError as error:
            raise RareboxError(f"{tempfile.gettempdir()}: {error.strerror}. Free some space or set TMPDIR.") from error

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        item = self.items[index]
        if isinstance(item, dict):
            return item
        self.file.seek(item[0])
        return {name: t.to(self.device, non_blocking=True) for name, t in load(self.file.read(item[1])).items()}
