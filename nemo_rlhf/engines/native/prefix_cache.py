"""Which slot of the KV cache holds which token: a radix tree that evicts its least recently used leaves."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nemo_rlhf.attention import Indices
from nemo_rlhf.records import Tokens, as_tokens, shared_length


@dataclass(eq=False)
class Node:
    tokens: Tokens
    slots: Indices
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    readers: int = 0
    last_used: int = 0

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, short of the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


@dataclass(frozen=True, eq=False)
class Lease:
    """A prefix that stays cached, of which the last `uncomputed` tokens are new, and `own` slots for what follows."""

    node: Node
    uncomputed: int
    own: Indices

    @cached_property
    def slots(self) -> Indices:
        """By position."""
        return np.concatenate([self.own, *(node.slots for node in self.node.lineage())][::-1])

    @cached_property
    def prefix_length(self) -> int:
        return len(self.slots) - len(self.own)


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._root = Node(as_tokens([]), np.empty(0, np.int64), None)
        self._free = np.empty(capacity, np.int64)  # a stack, so that the extent stays small
        self._free_count = self._never_used = capacity
        self._leased = 0
        self._clock = itertools.count(1)

    @property
    def extent(self) -> int:
        """Every slot that has been leased lies below it."""
        return self.capacity - self._never_used

    def lease(self, prefix: Tokens, room: int) -> Lease | None:
        """Hold `prefix` and `room` more slots. None means that other leases have to end first."""
        node, cached = self._match(self._root, prefix)
        missing = len(prefix) - cached
        self._add_reader(node, +1)
        if self._leased + missing + room > self.capacity:
            self._add_reader(node, -1)
            return None
        slots = self._allocate(missing + room)
        self._leased += missing + room
        if missing:
            node = self._attach(node, prefix[cached:], slots[:missing])
            node.readers = 1
        return Lease(node, missing, slots[missing:])

    def release(self, lease: Lease, computed: Tokens) -> None:
        """End a lease. The tokens that were computed in its own slots stay cached for as long as there is room."""
        node, cached = self._match(lease.node, computed)
        if cached < len(computed):
            self._attach(node, computed[cached:], lease.own[cached : len(computed)])
        self._give_back(np.concatenate([lease.own[:cached], lease.own[len(computed) :]]))
        self._leased -= len(lease.own)
        self._add_reader(lease.node, -1)

    def _match(self, node: Node, tokens: Tokens) -> tuple[Node, int]:
        """Follow `tokens` down from `node` as far as they are cached, splitting the node where they part from it."""
        matched = 0
        while matched < len(tokens) and (child := node.children.get(int(tokens[matched]))):
            length = shared_length(child.tokens, tokens[matched:])
            node = child if length == len(child.tokens) else self._split(node, child, length)
            node.last_used = next(self._clock)
            matched += length
        return node, matched

    def _split(self, parent: Node, node: Node, length: int) -> Node:
        """`node` keeps the tail, since leases point to it."""
        head = self._attach(parent, node.tokens[:length], node.slots[:length])
        node.tokens, node.slots, node.parent = node.tokens[length:], node.slots[length:], head
        head.children[int(node.tokens[0])] = node
        head.readers = node.readers
        return head

    def _attach(self, parent: Node, tokens: Tokens, slots: Indices) -> Node:
        node = parent.children[int(tokens[0])] = Node(tokens, slots, parent, last_used=next(self._clock))
        return node

    def _add_reader(self, leaf: Node, change: int) -> None:
        for node in leaf.lineage():
            self._leased += len(node.slots) * (bool(node.readers + change) - bool(node.readers))
            node.readers += change

    def _allocate(self, count: int) -> Indices:
        if count > self._free_count:
            # Evicting a little more than is needed spares the next requests a walk over the tree.
            self._evict(until_free=count + self.capacity // 32)
        self._free_count -= count
        if self._free_count < self._never_used:  # the bottom of the stack is written only when it is reached
            places = np.arange(self._free_count, self._never_used)
            self._free[places], self._never_used = self.capacity - 1 - places, self._free_count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def _give_back(self, slots: Indices) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _evict(self, until_free: int) -> None:
        nodes = [self._root]
        for node in nodes:
            nodes.extend(node.children.values())
        leaves = [(node.last_used, node) for node in nodes if not node.children]
        heapq.heapify(leaves)
        while leaves and self._free_count < until_free:
            _, node = heapq.heappop(leaves)
            if node.readers or node.parent is None:
                continue
            self._give_back(node.slots)
            del node.parent.children[int(node.tokens[0])]
            if not node.parent.children:
                heapq.heappush(leaves, (node.parent.last_used, node.parent))
