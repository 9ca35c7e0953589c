"""A call's tensors, copied into one file in memory that the worker shares. core/memory.cpp maps the same file."""

import hashlib
import mmap
import os
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tilebook.errors import UnsupportedError

_ALIGNMENT = 512  # as on the chip


class Memory:
    """Tensors that overlap on the host overlap here. The file's second half has a 1 for each byte that was written."""

    def __init__(self, tensors: Sequence[Tensor], nz: Collection[int] = ()) -> None:
        """`nz` numbers those that the chip holds in strips. On the host they have plain rows, like the others."""
        self._given = tensors
        self._hosts = [_in_strips(tensor) if index in nz else _bytes_of(tensor) for index, tensor in enumerate(tensors)]
        self.places, self.size = _lay_out(tensors)
        self.file = os.fdopen(os.memfd_create("tilebook"), "r+b")
        self.file.truncate(2 * self.size)
        whole = torch.frombuffer(mmap.mmap(self.file.fileno(), 0), dtype=torch.uint8)
        self._bytes, self._written = whole.split(self.size)
        for host, own in zip(self._hosts, self._parts(), strict=True):
            own.view(host.shape).copy_(host)

    def tensors(self) -> list[Tensor]:
        return [own.view(t.dtype).view(t.shape) for t, own in zip(self._given, self._parts(), strict=True)]

    def digests(self) -> list[bytes]:
        return [hashlib.sha256(own.numpy().data).digest() for own in self._parts()]

    def repeat_writes_of(self, other: "Memory") -> None:
        torch.where(other._written.view(torch.bool), other._bytes, self._bytes, out=self._bytes)

    def copy_back(self) -> None:
        """Whatever the tensors hold by now, they end with the chip's bytes. They are then let go."""
        for host, own in zip(self._hosts, self._parts(), strict=True):
            if not torch.equal(host, own.view(host.shape)):
                host.copy_(own.view(host.shape))
        self._given = self._hosts = []

    def _parts(self) -> list[Tensor]:
        return [self._bytes[place : place + t.nbytes] for t, place in zip(self._given, self.places, strict=True)]


def _lay_out(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Each tensor's place, and the size of all. They depend on how the tensors overlap, not on where they lie."""
    groups: list[list[int]] = []
    end = 0
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].data_ptr()):
        if not groups or tensors[index].data_ptr() >= end:
            groups.append([])
        groups[-1].append(index)
        end = max(end, tensors[index].data_ptr() + tensors[index].nbytes)
    places, size = [0] * len(tensors), _ALIGNMENT
    for group in sorted(groups, key=min):
        start = tensors[group[0]].data_ptr() // 8 * 8 if len(group) > 1 else tensors[group[0]].data_ptr()
        for index in group:
            places[index] = size + tensors[index].data_ptr() - start
        size = -(-max(places[index] + tensors[index].nbytes for index in group) // _ALIGNMENT) * _ALIGNMENT
    return places, size


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _in_strips(tensor: Tensor) -> Tensor:
    """A view of its bytes in NZ order: each matrix is cut into strips of 32 bytes, which lie one after another."""
    if tensor.dim() < 2 or tensor.shape[-2] % 16 or tensor.shape[-1] * tensor.itemsize % 32:
        raise UnsupportedError(
            f"The software chip takes an NZ tensor only in whole blocks of 16 rows by 32 bytes, and this one is "
            f"{list(tensor.shape)}. Pad it, or use `--run_mode emu`."
        )
    return _bytes_of(tensor).view(-1, tensor.shape[-2], tensor.shape[-1] * tensor.itemsize // 32, 32).transpose(1, 2)
