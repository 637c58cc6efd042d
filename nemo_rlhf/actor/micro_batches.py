"""Which examples each replica runs together."""

from collections.abc import Sequence

from nemo_rlhf.attention.packing import in_prefix_order, within_budget
from nemo_rlhf.records import Example
from nemo_rlhf.world import balanced_runs


def plan_micro_batches(examples: Sequence[Example], budget: int, replicas: int, stages: int) -> list[list[list[int]]]:
    """For each replica, micro-batches of indices into `examples`. Those that share a prefix stay together."""
    queue, plan = in_prefix_order(examples), []
    costs = [one.after_previous for one in queue]
    for run in balanced_runs(costs, replicas):
        # A pipeline idles unless it has more micro-batches than stages. Splitting by a lower token budget instead would
        # isolate every example whose shared prefix alone exceeds it.
        parts = balanced_runs(costs[run], 1 if stages == 1 else 2 * stages)
        plan.append([indices for part in parts for indices in within_budget(queue[run][part], budget)])
    return plan
