"""What colocated trainers hold at once. NaN on a CPU shows a use in the wrong turn, but not a GPU that is full."""

from itertools import product
from unittest.mock import Mock

import pytest

from megatron_alive.driver.colocation import ColocatedPolicies
from megatron_alive.driver.memory import MemoryRecord

NOTHING, WEIGHTS, EVERYTHING = "nothing", "weights", "everything"


@pytest.mark.parametrize("order", [(0,), (0, 1), (1, 0)])
def test_a_trainer_that_holds_its_optimizer_has_the_gpu_to_itself(order):
    held, seen = [NOTHING, NOTHING], set()

    def policy(number):
        def hold(what):
            held[number] = what
            seen.add(tuple(held))

        ranks = Mock(
            reload=lambda: hold(EVERYTHING), offload=lambda keep_weights: hold(WEIGHTS if keep_weights else NOTHING)
        )
        return Mock(actor=Mock(ranks=ranks), servers=Mock(has_losses=False))

    policies = [policy(0), policy(1)]
    turns = ColocatedPolicies(policies, server_memory=0.4)
    for step in (1, 2):
        for number in order:
            turns.take_turn(policies[number])
        turns.try_to_publish(step)
        assert held == [NOTHING, NOTHING]
    assert (WEIGHTS, WEIGHTS) in seen
    assert seen <= {(EVERYTHING, NOTHING), (NOTHING, EVERYTHING), *product((NOTHING, WEIGHTS), repeat=2)}


@pytest.mark.parametrize("weights_stay", [True, False])
def test_after_a_failed_wake_up_beside_the_weights_they_go_in_this_job_and_the_next(tmp_path, weights_stay):
    def job():
        policy = Mock(servers=Mock(has_losses=False), memory=Mock(record=MemoryRecord(tmp_path / "memory.json", {})))
        policy.actor.ranks.make_room.return_value = weights_stay
        return policy, policy.actor.ranks, ColocatedPolicies([policy], server_memory=0.8)

    policy, ranks, turns = job()
    turns.try_to_publish(0)
    turns.take_turn(policy)
    policy.servers.wake_cache.side_effect = lambda: setattr(policy.servers, "has_losses", True)
    turns.try_to_publish(1)
    policy.servers.wake_cache.side_effect = None
    policy.servers.make_ready.side_effect = lambda: setattr(policy.servers, "has_losses", False)
    turns.try_to_publish(1)
    assert ranks.measure_servers.call_count == 1  # A server that failed shows nothing of what it needs.
    assert ranks.make_room.call_count == (2 if weights_stay else 3)

    policy, ranks, turns = job()
    turns.try_to_publish(1)
    assert ranks.make_room.called != weights_stay
    assert ranks.offload.call_args.kwargs == {"keep_weights": not weights_stay}
