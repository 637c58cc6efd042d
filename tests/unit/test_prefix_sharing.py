"""Properties of the prefix cache, of packing, and of the division of work."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nemo_rlhf.actor.micro_batches import plan_micro_batches
from nemo_rlhf.attention.packing import pack
from nemo_rlhf.engines.native.prefix_cache import PrefixCache
from nemo_rlhf.records import Example, as_tokens
from nemo_rlhf.world import balanced_runs

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(as_tokens)
examples = st.lists(st.builds(Example, tokens, st.lists(tokens, min_size=1, max_size=3).map(tuple)), min_size=1)


@given(st.integers(16, 60), st.lists(st.tuples(tokens, tokens, st.integers(0, 8)), min_size=10, max_size=40))
def test_a_leased_slot_always_holds_its_own_prefix(capacity, requests):
    cache, contents, running = PrefixCache(capacity), {}, []

    def prefixes(sequence):
        return [tuple(sequence[: length + 1]) for length in range(len(sequence))]

    for prefix, own, used in requests:
        while not (lease := cache.lease(prefix, len(own))):
            ended, _, computed = running.pop(used % len(running))  # with none running, there must have been room
            cache.release(ended, computed)
        whole = np.concatenate([prefix, own])
        new = slice(len(prefix) - lease.uncomputed, None)
        contents.update(zip(lease.slots[new], prefixes(whole)[new], strict=True))
        running.append((lease, whole, own[:used]))
        for held, sequence, _ in running:
            assert [
                contents[slot]
                for slot in [*(slot for node in [*held.node.lineage()][::-1] for slot in node.slots), *held.own]
            ] == prefixes(sequence)
    assert max(contents) < capacity
    for lease, _, computed in running:
        cache.release(lease, computed)
    assert sorted(cache.lease(as_tokens([]), capacity).own) == list(range(capacity))


def test_the_least_recently_used_prefix_is_evicted_first():
    cache = PrefixCache(9)

    def use(token):
        lease = cache.lease(as_tokens([token] * 3), 0)
        cache.release(lease, as_tokens([]))
        return lease.uncomputed

    assert [use(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)] == [3, 3, 3, 0, 3, 0, 0, 3]


@given(examples)
def test_packing_holds_each_distinct_prefix_once(batch):
    packed = pack(batch)
    prefix_at = {
        query: tuple(packed.tokens[segment.keys[: packed.positions[query] + 1]])
        for segment in packed.segments
        for query in segment.queries
    }
    assert len(set(prefix_at.values())) == len(packed.tokens)
    wanted = [
        ((*example.prompt, *completion[:place]), token)
        for example in batch
        for completion in example.completions
        for place, token in enumerate(completion)
    ]
    assert [(prefix_at[at], target) for at, target in zip(packed.readouts, packed.targets, strict=True)] == wanted


@given(examples, st.integers(1, 60), st.integers(1, 6), st.integers(1, 3))
def test_micro_batches_hold_each_example_once_within_the_budget(batch, budget, replicas, stages):
    plan = plan_micro_batches(batch, budget, replicas, stages)
    micro_batches = [indices for replica in plan for indices in replica]
    assert len(plan) == replicas
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(batch)))
    for indices in micro_batches:
        assert len(indices) == 1 or len(pack([batch[index] for index in indices]).tokens) <= budget


def test_pipeline_micro_batches_share_a_long_prefix():
    batch = [Example(as_tokens([1] * 200), (as_tokens([index] * 60),)) for index in range(12)]
    [micro_batches] = plan_micro_batches(batch, budget=1024, replicas=1, stages=2)
    assert len(micro_batches) == 4


@given(st.lists(st.integers(1, 50)), st.integers(1, 8))
def test_runs_cover_the_list_and_are_balanced(costs, count):
    runs = [costs[run] for run in balanced_runs(costs, count)]
    assert len(runs) == count
    assert [cost for run in runs for cost in run] == costs
    assert all(sum(run) <= sum(costs) / count + max(costs, default=0) for run in runs)
