"""Draws of a pairing, kept as their differences from the first, and on disk once they are many."""

import mmap
from collections.abc import Iterable
from tempfile import TemporaryFile
from typing import Any
from weakref import finalize

import numpy as np

from pm_shuffle.backend.jit import jit

_IN_MEMORY = 2**26  # bytes


@jit
def _encode(pairing: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """A bit for each row, then the columns of the rows whose bit is set."""
    end = (len(pairing) + 31) // 32
    record = np.zeros(end + len(pairing) + 1, np.uint32)
    for row in range(len(pairing)):
        differs = pairing[row] != reference[row]
        record[row >> 5] |= np.uint32(differs) << (row & 31)
        record[end] = pairing[row]
        end += differs
    return record[:end]


@jit
def _decode(record: np.ndarray, reference: np.ndarray) -> np.ndarray:
    pairing, place = reference.copy(), (len(reference) + 31) // 32
    for row in range(len(reference)):
        if (record[row >> 5] >> (row & 31)) & 1:
            pairing[row] = record[place]
            place += 1
    return pairing


class PairingStore:
    """A list of pairings that only grows. Its file is anonymous, and goes when it does.

    If a write fails, `error` says why, and that draw and any later ones stay in memory.
    """

    def __init__(self, reference: np.ndarray, records: Iterable[bytes] = ()) -> None:
        self.reference, self.size = reference, 0
        self.records: list[bytes | slice] = []  # each draw, or its place in the file
        self.file: Any = None
        self.error: str | None = None
        for record in records:
            self._keep(record)

    def append(self, pairing: np.ndarray) -> None:
        self._keep(_encode(pairing.astype(np.int32, copy=False), self.reference).tobytes())

    def _keep(self, record: bytes) -> None:
        self.size += len(record)
        try:
            in_memory = self.size <= _IN_MEMORY or self.error
            self.records.append(record if in_memory else self._write(record))
        except OSError as error:
            self.error = str(error)
            self.records.append(record)

    def _write(self, record: bytes) -> slice:
        if self.file is None:
            self.file = TemporaryFile(buffering=0)  # noqa: SIM115
            finalize(self, self.file.close)
        start, written = self.file.tell(), 0
        while written < len(record):
            written += self.file.write(record[written:])
        return slice(start, start + written)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, number: int) -> np.ndarray:
        return _decode(np.frombuffer(self._read(self.records[number]), np.uint32), self.reference)

    def _read(self, record: bytes | slice) -> bytes:
        if isinstance(record, bytes):
            return record
        # Forked processes share the file's offset, which a map does not use.
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            return whole[record]

    def __reduce__(self) -> tuple[type, tuple]:
        return PairingStore, (self.reference, list(map(self._read, self.records)))

    def __deepcopy__(self, memo: dict) -> "PairingStore":
        """ArviZ copies traces freely, and a finished store never changes."""
        return self
