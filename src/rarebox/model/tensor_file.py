"""Safetensors files with a checksum, so that damage is noticed when they are read."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rarebox.errors import RareboxError
from rarebox.files.atomic import atomic_file

CHECKSUM = "crc32"


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return a CRC of the tensors' names, shapes and bytes."""
    crc = 0
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        crc = zlib.crc32(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, crc)
    return crc


def write_tensors(path: Path, tensors: Mapping[str, Tensor], *, durable: bool = False) -> None:
    """Write the file whole, or leave what was there."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_file(path, durable=durable) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file({**plain, CHECKSUM: torch.tensor(checksum(plain))}, draft)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return a file's tensors, or refuse it if it is missing or damaged."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise RareboxError(f"{path}: missing or damaged: {error}. Restore it from a copy.") from error
    stored = tensors.pop(CHECKSUM, None)
    if stored is None or stored.tolist() != checksum(tensors):
        raise RareboxError(f"{path}: damaged: its contents do not match its checksum. Restore it from a copy.")
    return tensors


def stored_checksum(path: Path) -> int:
    """Return the checksum in a file without reading its other tensors."""
    with safe_open(path, "pt") as file:
        return int(file.get_tensor(CHECKSUM))
