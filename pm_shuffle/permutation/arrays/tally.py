"""Count how often each pair is drawn."""

import numpy as np

from pm_shuffle.permutation.arrays.kernels import compiled


@compiled
def add_draws(
    indptr: np.ndarray, columns: np.ndarray, counts: np.ndarray, draws: np.ndarray, unmatched: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge pairings into a CSR table of counts with sorted columns."""
    size, n = draws.shape
    new_indptr = np.zeros(n + 1, np.int64)
    new_columns = np.empty(len(columns) + size * n, np.int32)
    new_counts = np.empty(len(columns) + size * n, np.int32)
    seen, distinct = np.zeros(max(n, unmatched + 1), np.int32), np.empty(size, np.int32)
    end = 0
    for row in range(n):
        found = 0
        for t in range(size):
            column = draws[t, row]
            if column != unmatched:
                if seen[column] == 0:  # an insertion sort: a row has few distinct partners
                    place = found
                    while place and distinct[place - 1] > column:
                        distinct[place] = distinct[place - 1]
                        place -= 1
                    distinct[place] = column
                    found += 1
                seen[column] += 1
        old, new = indptr[row], 0
        while old < indptr[row + 1] or new < found:
            from_old = old < indptr[row + 1] and (new == found or columns[old] <= distinct[new])
            column = columns[old] if from_old else distinct[new]
            new_columns[end] = column
            new_counts[end] = seen[column] + (counts[old] if from_old else 0)
            old, new, end = old + from_old, new + (seen[column] > 0), end + 1
            seen[column] = 0
        new_indptr[row + 1] = end
    return new_indptr, new_columns[:end], new_counts[:end]
