"""Best pairings for a sparse table of gains, and why a table allows none."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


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
    # The solver needs nonzero costs, and rounding error can make it cycle.
    spread = np.ptp(gains.data) or 1.0
    costs = np.rint((gains.data.max() - gains.data) / spread * 2**30) + 1
    table = sparse.csr_array(
        (costs, gains.indices.astype(np.int32), gains.indptr.astype(np.int32)), shape=gains.shape
    )
    return csgraph.min_weight_full_bipartite_matching(table)[1].astype(np.int32)


def best_partial(gains: sparse.csr_array) -> np.ndarray:
    """As `best_complete`, but a row may take no column (−1) and gain nothing."""
    gains = keep_entries(gains, gains.data > 0)
    n, m = gains.shape
    pairing, rows = np.full(n, -1, np.int32), entry_rows(gains)
    if gains.nnz == 0:
        return pairing
    # A pair that outweighs the rest of its row and column together is in a best pairing.
    rivals = gains.sum(axis=1)[rows] + gains.sum(axis=0)[gains.indices] - 2 * gains.data
    sure = gains.data > rivals
    pairing[rows[sure]] = gains.indices[sure]
    taken = np.zeros(m, bool)
    taken[gains.indices[sure]] = True
    rest = keep_entries(gains, (pairing[rows] < 0) & ~taken[gains.indices])
    contested = np.flatnonzero(np.diff(rest.indptr))
    if len(contested):
        places = np.arange(len(contested) + 1)
        none = sparse.csr_array((np.zeros(len(contested)), places[:-1], places))
        chosen = best_complete(sparse.hstack([rest[contested], none], format="csr"))
        pairing[contested] = np.where(chosen < m, chosen, -1)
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
