"""Draws of a pairing, kept as their differences from the first, and on disk once they are many."""

from io import SEEK_END
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Any
from weakref import finalize

import numpy as np

from pm_shuffle.permutation.arrays.kernels import compiled

_IN_MEMORY = 2**26  # bytes


@compiled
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


@compiled
def _decode(record: np.ndarray, reference: np.ndarray) -> np.ndarray:
    pairing, place = reference.copy(), (len(reference) + 31) // 32
    for row in range(len(reference)):
        if (record[row >> 5] >> (row & 31)) & 1:
            pairing[row] = record[place]
            place += 1
    return pairing


class PairingStore:
    """A list of pairings that only grows. Its file is anonymous, and goes when it does."""

    def __init__(self, reference: np.ndarray, ends: Any = (0,), data: bytes = b"") -> None:
        self.reference, self.ends = reference, list(ends)
        self.file, self.lock = SpooledTemporaryFile(_IN_MEMORY), Lock()  # noqa: SIM115
        finalize(self, self.file.close)
        self.file.write(data)

    def append(self, pairing: np.ndarray) -> None:
        record = _encode(pairing.astype(np.int32, copy=False), self.reference)
        with self.lock:
            self.file.seek(0, SEEK_END)
            self.file.write(record.data)
            self.ends.append(self.file.tell())

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, number: int) -> np.ndarray:
        return _decode(
            np.frombuffer(self._read(self.ends[number], self.ends[number + 1]), np.uint32),
            self.reference,
        )

    def _read(self, start: int, end: int) -> bytes:
        with self.lock:
            self.file.seek(start)
            return self.file.read(end - start)

    def __reduce__(self) -> tuple[type, tuple]:
        return PairingStore, (self.reference, self.ends, self._read(0, self.ends[-1]))

    def __deepcopy__(self, memo: dict) -> "PairingStore":
        """ArviZ copies traces freely, and a finished store never changes."""
        return self
