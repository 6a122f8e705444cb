"""Best pairings for a sparse table of gains, and why a table allows none."""

from heapq import heappop, heappush

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from pm_shuffle.backend.jit import jit

_SEARCH, _ALL_SEARCHES = 200, 1e7  # entries: for each row, and to share among the rows


def entry_rows(table: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(table.shape[0], dtype=np.int32), np.diff(table.indptr))


def keep_entries(table: sparse.csr_array, keep: np.ndarray) -> sparse.csr_array:
    """Drop entries without touching stored zeros, which are scores."""
    indptr = np.concatenate([[0], np.cumsum(keep)])[table.indptr].astype(table.indptr.dtype)
    return sparse.csr_array((table.data[keep], table.indices[keep], indptr), shape=table.shape)


def pattern(table: sparse.csr_array) -> sparse.csr_array:
    ones = np.ones(table.nnz, np.int8)
    return sparse.csr_array((ones, table.indices, table.indptr), shape=table.shape)


def components(table: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Label the rows and the columns that stored pairs connect."""
    n, m = table.shape
    indptr = np.pad(table.indptr, (0, m), mode="edge")
    graph = sparse.csr_array((np.ones(table.nnz), table.indices + n, indptr), shape=(n + m, n + m))
    labels = csgraph.connected_components(graph, directed=False)[1]
    return labels[:n], labels[n:]


def best_complete(gains: sparse.csr_array) -> np.ndarray:
    """The column of each row, among stored pairs, with the largest total gain."""
    return _solve(gains, -np.inf)


def best_partial(gains: sparse.csr_array) -> np.ndarray:
    """As `best_complete`, but a row may take no column (−1) and gain nothing."""
    return _solve(gains, 0.0)


def good_partial(gains: sparse.csr_array) -> np.ndarray:
    """`best_partial` in linear time. Ties and hubs in a large table may leave it short of best."""
    return _solve(gains, 0.0, _SEARCH + _ALL_SEARCHES / gains.shape[0])


def _solve(gains: sparse.csr_array, without: float, budget: float = np.inf) -> np.ndarray:
    indptr, columns = gains.indptr.astype(np.int64), gains.indices.astype(np.int32, copy=False)
    return _augment(indptr, columns, gains.data.astype(float), gains.shape[1], without, budget)


@jit
def _favourites(
    indptr: np.ndarray, columns: np.ndarray, gains: np.ndarray, width: int, without: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each column to the keenest row that likes it best. Return also holders and gains."""
    n = len(indptr) - 1
    pairing, holder = np.full(n, -1, np.int32), np.full(width, -1, np.int32)
    profit = np.zeros(n)
    for row in range(n):
        gain, column = without, -1
        for t in range(indptr[row], indptr[row + 1]):
            if gains[t] > gain:
                gain, column = gains[t], columns[t]
        rival = holder[column]
        if column < 0 or (rival >= 0 and profit[rival] >= gain):
            continue
        if rival >= 0:
            pairing[rival], profit[rival] = -1, 0.0
        pairing[row], holder[column], profit[row] = column, row, gain
    return pairing, holder, profit


@jit
def _augment(
    indptr: np.ndarray,
    columns: np.ndarray,
    gains: np.ndarray,
    width: int,
    without: float,
    budget: float,
) -> np.ndarray:
    """Shortest augmenting paths. SciPy's sparse solver takes time quadratic in the rows.

    Each row holds the column that gains it most net of the prices, or else gains `without`.
    A row's search ends before it has looked at more than `budget` entries of other rows.
    """
    pairing, holder, profit = _favourites(indptr, columns, gains, width, without)
    price = np.zeros(width)
    distance, parent = np.full(width, np.inf), np.empty(width, np.int32)
    settled, touched = np.zeros(width, np.bool_), np.empty(width, np.int32)
    for start in np.flatnonzero(pairing < 0):
        heap, count = [(0.0, 0)][:0], 0
        row, base, work = start, 0.0, 0
        best, last_row, last_column = np.inf, start, -1
        while True:
            if base + profit[row] - without < best:
                best, last_row, last_column = base + profit[row] - without, row, -1
            for t in range(indptr[row], indptr[row + 1]):
                if base + profit[row] - gains[t] >= best:  # no price is negative
                    continue
                column = int(columns[t]) + 0  # Numba widens the sum, to match the heap
                through = base + profit[row] + price[column] - gains[t]
                if through >= best:
                    continue
                if holder[column] < 0:
                    best, last_row, last_column = through, row, column
                elif through < distance[column] and not settled[column]:
                    if distance[column] == np.inf:
                        touched[count], count = column, count + 1
                    distance[column], parent[column] = through, row
                    heappush(heap, (through, column))
            while len(heap) and settled[heap[0][1]]:
                heappop(heap)
            if not len(heap) or heap[0][0] >= best:
                break
            base, column = heappop(heap)
            row = holder[column]
            work += indptr[row + 1] - indptr[row]
            if work > budget:
                break
            settled[column] = True
        for column in touched[:count]:
            if settled[column]:
                price[column] += best - distance[column]
                profit[holder[column]] -= best - distance[column]
            distance[column], settled[column] = np.inf, False
        profit[start] = -best
        row, column = last_row, last_column
        while True:
            lost, pairing[row] = pairing[row], column
            if column >= 0:
                holder[column] = row
            if row == start:
                break
            row, column = parent[lost], lost
    return pairing


def complete(pairing: np.ndarray, row_group: np.ndarray, column_group: np.ndarray) -> np.ndarray:
    """Give the rows without a column the spare columns of their group."""
    rows = np.flatnonzero(pairing < 0)
    spare = np.ones(len(pairing), bool)
    spare[pairing[pairing >= 0]] = False
    columns = np.flatnonzero(spare)
    pairing = pairing.copy()
    pairing[rows[np.argsort(row_group[rows], kind="stable")]] = columns[
        np.argsort(column_group[columns], kind="stable")
    ]
    return pairing


def any_complete(table: sparse.csr_array, argument: str) -> np.ndarray:
    """Some pairing among stored pairs, or an error that names rows with too few columns."""
    pairing = csgraph.maximum_bipartite_matching(pattern(table), perm_type="column")
    if pairing.min() >= 0:
        return pairing.astype(np.int32)
    advice = "If some records have no partner, use Matching."
    if len(empty := np.flatnonzero(np.diff(table.indptr) == 0)):
        raise ValueError(f"`{argument}` forbids every pair of {name_rows(empty)}. {advice}")
    stranded = int(np.argmin(pairing))
    crowd = csgraph.breadth_first_order(
        eviction_graph(table, pairing), stranded, return_predecessors=False
    )
    raise ValueError(
        f"`{argument}` allows no complete pairing: {name_rows(np.sort(crowd))} have only "
        f"{len(crowd) - 1} allowed column(s) between them. {advice}"
    )


def eviction_graph(table: sparse.csr_array, pairing: np.ndarray) -> sparse.csr_array:
    """An arc from each row to the holder of each column that it may take."""
    holder = np.zeros(len(pairing), np.int32)
    holder[pairing[pairing >= 0]] = np.flatnonzero(pairing >= 0)
    return sparse.csr_array(
        (np.ones(table.nnz), holder[table.indices], table.indptr.copy()), shape=table.shape
    )


def name_rows(rows: np.ndarray) -> str:
    listed = ", ".join(map(str, rows[:10]))
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    return f"row{'s' * (len(rows) > 1)} {listed}{more}"
