"""Which elements of the outputs no call has written. Several calls may each fill a part of one tensor."""

import math
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch

from tilebook.emu.faults import Site
from tilebook.emu.writes import Box

FIX = (
    "make the loops cover every element: a tail needs `(rows + TILE - 1) // TILE` iterations. If the rest is meant to "
    "stay as it was, pass --allow-partial or allow_partial=True."
)


class Written(NamedTuple):
    """What one call wrote to one argument."""

    name: str
    tensor: torch.Tensor
    boxes: list[Box] | None  # None: all of it
    site: Site


class _Span(NamedTuple):
    """The same without the tensor, so that the ledger keeps no memory alive."""

    start: int
    shape: tuple[int, ...]  # the last axis counts the bytes of an element

    def within(self, storage: np.ndarray) -> np.ndarray:
        return storage[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class _Storage:
    def __init__(self) -> None:
        self.whole: set[_Span] = set()
        self.parts: dict[_Span, tuple[str, Site, list[Box]]] = {}

    def gaps(self) -> list[tuple[str, Site]]:
        spans = [*self.whole, *self.parts]
        written = np.zeros(max(span.start + math.prod(span.shape) for span in spans), bool)
        for span in self.whole:
            span.within(written)[...] = True
        for span, (_, _, boxes) in self.parts.items():
            for box in boxes:
                span.within(written)[box] = True
        found = []
        for span, (name, site, _) in self.parts.items():
            missing = ~span.within(written)[..., 0]
            if missing.any():
                first = [int(i) for i in np.unravel_index(missing.argmax(), missing.shape)]
                count = f"{int(missing.sum()):,} of the {missing.size:,} elements"
                found.append((f"{count} of `{name}` were never written; the first is {first}.", site))
        return found


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, _Storage] = weakref.WeakKeyDictionary()
        self._partly_written: dict[_Storage, None] = {}  # in order, and kept after their tensors have gone

    def add(self, outputs: list[Written]) -> None:
        with self._lock:
            for name, tensor, boxes, site in outputs:
                storage = self._storages.setdefault(tensor.untyped_storage(), _Storage())
                size = tensor.element_size()
                span = _Span(int(tensor.storage_offset()) * size, (*tensor.shape, size))
                if boxes is None:
                    storage.whole.add(span)
                else:
                    storage.parts.setdefault(span, (name, site, []))[2].extend(boxes)
                    self._partly_written[storage] = None

    def gaps(self) -> list[tuple[str, Site]]:
        """For each output with elements left unwritten: what is missing, and a line that wrote the rest."""
        with self._lock:
            return [gap for storage in self._partly_written for gap in storage.gaps()]
