"""Message passing over the edges, planned once as a list of multiplications.

Each edge holds its own draw for both of its items, and an answer is the largest draw at
its item. Given the answers, a draw lies either *below* the answer or *at* it, and each item
needs at least one draw at its answer. A message is a table with one axis for each item that it
touches: index 0 if all of the item's draws so far lie below, and 1 if some draw lies at the
answer. Index 1 is stored divided by the item's chance ε that a draw lies at the answer, which
keeps rare answers from underflowing. No term is negative.
"""

from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pm_shuffle.cca.item_graph import ItemGraph

MAX_WIDTH = 10

# A message's items, and the slot of each of its entries.
_Message = tuple[list[int], np.ndarray]


class GraphTooWideError(ValueError):
    """The edges are too dense for the exact likelihood."""


class Circuit(NamedTuple):
    """A graph's structure and its plan of messages, as compiled code takes them.

    Numbers live in slots. Slot 0 holds one, the next slots hold each item's ε, and then come
    four for each edge's table. Each row (out, a, b) of ``products`` adds slot a times slot b to
    slot out. Each row of ``stages`` gives the first product and the first slot of one message,
    and the last row gives their totals. The last slot is the result.
    """

    loadings: np.ndarray
    edge_items: np.ndarray
    degree: np.ndarray
    is_reversed: np.ndarray
    products: np.ndarray
    stages: np.ndarray


def elimination_order(graph: ItemGraph) -> list[int]:
    """Order the items with edges, least fill first, or refuse a graph that is too wide."""
    neighbours: dict[int, set[int]] = {}
    for first, second in graph.edge_items.tolist():
        neighbours.setdefault(first, set()).add(second)
        neighbours.setdefault(second, set()).add(first)

    def cost(item: int) -> tuple[int, int]:
        pairs = combinations(neighbours[item], 2)
        return sum(b not in neighbours[a] for a, b in pairs), len(neighbours[item])

    order = []
    while neighbours:
        narrow = [item for item, others in neighbours.items() if len(others) <= MAX_WIDTH]
        if not narrow:
            items = graph.items
            names = ", ".join(repr(items[item]) for item in sorted(neighbours)[:30])
            more = f" and {len(neighbours) - 30} more" if len(neighbours) > 30 else ""
            raise GraphTooWideError(
                f"The edges among {names}{more} are too dense for the exact likelihood: their "
                f"width is above the limit of {MAX_WIDTH}. Use PairwiseCCA, or drop some edges."
            )
        order.append(min(narrow, key=cost))
        others = neighbours.pop(order[-1])
        for other in others:
            neighbours[other] = (neighbours[other] | others) - {other, order[-1]}
    return order


@lru_cache(maxsize=16)
def plan_circuit(graph: ItemGraph) -> Circuit:
    """Plan the messages that sum over the draws of all edges."""
    order = elimination_order(graph)
    first_edge_slot = 1 + len(graph.degree)
    planner = _Planner(first_edge_slot + 4 * len(graph.edge_items))
    messages = [
        (ends, first_edge_slot + 4 * edge + np.arange(4).reshape(2, 2))
        for edge, ends in enumerate(graph.edge_items.tolist())
    ]
    for item in order:
        touching = sorted((m for m in messages if item in m[0]), key=lambda m: -len(m[0]))
        messages = [message for message in messages if item not in message[0]]
        items, slots = planner.join_all(touching)
        rest = [other for other in items if other != item]
        messages.append((rest, slots.take(1, axis=items.index(item))))
    one: _Message = ([], np.array(0))
    planner.join_all([one, one, *messages])

    structure = graph.loadings, graph.edge_items, graph.degree, graph.is_reversed
    circuit = Circuit._make([*(array.copy() for array in structure), *planner.finish()])
    for array in circuit:
        # Compiled graphs hold these as constants; the same type here saves a compilation.
        array.flags.writeable = False
    return circuit


class _Planner:
    """Records products as messages are joined."""

    def __init__(self, n_slots: int) -> None:
        self.n_slots = n_slots
        self.first_slots: list[int] = []
        # For each stage, batches of products; a batch reads only what came before it.
        self.batches: list[list[np.ndarray]] = []

    def _allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        slots = self.n_slots + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.n_slots += slots.size
        return slots

    def _record(self, *slots: np.ndarray | int) -> None:
        self.batches[-1].append(np.stack(np.broadcast_arrays(*slots), axis=-1).reshape(-1, 3))

    def join_all(self, messages: list[_Message]) -> _Message:
        result = messages[0]
        for message in messages[1:]:
            result = self._join(result, message)
        return result

    def _join(self, left: _Message, right: _Message) -> _Message:
        self.first_slots.append(self.n_slots)
        self.batches.append([])
        items = left[0] + [item for item in right[0] if item not in left[0]]
        shared = [axis for axis, item in enumerate(items) if item in left[0] and item in right[0]]
        first, second = _align(left, items), _align(right, items)
        # A shared item has a draw at its answer if the left has one, whatever the right
        # holds, or if only the right has one. Index 2 of the right stands for "whatever".
        for axis in shared:
            either = self._allocate(second.take([0], axis).shape)
            self._record(either, second.take([0], axis), 0)
            self._record(either, second.take([1], axis), 1 + items[axis])
            second = np.concatenate([second, either], axis)
        out = result = self._allocate((2,) * len(items))
        for axis in shared:
            first, out = first.take([0, 0, 1], axis), out.take([0, 1, 1], axis)
        self._record(out, first, second)
        return items, result

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the products that the result depends on, and the stages' bounds."""
        needed = np.arange(self.n_slots) == self.n_slots - 1
        for stage in self.batches[::-1]:
            for index in range(len(stage))[::-1]:
                stage[index] = stage[index][needed[stage[index][:, 0]]]
                needed[stage[index][:, 1:]] = True
        stages = [np.concatenate(stage) for stage in self.batches]
        first_products = np.cumsum([0, *map(len, stages)])
        bounds = np.column_stack([first_products, [*self.first_slots, self.n_slots]])
        return np.concatenate(stages).astype(np.uint32), bounds


def _align(message: _Message, items: list[int]) -> np.ndarray:
    """Give a message one axis for each of ``items``, of length one where it has none."""
    own, slots = message
    ordered = np.transpose(slots, [own.index(item) for item in items if item in own])
    return ordered.reshape([2 if item in own else 1 for item in items])
