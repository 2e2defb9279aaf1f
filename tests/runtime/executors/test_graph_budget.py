import random

import hypothesis
import hypothesis.strategies as st
import torch

from autohalf.runtime.executors import graph_budget
from autohalf.runtime.executors.graph_budget import COST, FREE_SHAPES, SAVING, STAKE, GraphBudget


def captured_among(shapes):
    budget, captured, replays = GraphBudget(), set(), 0
    for shape in shapes:
        if shape in captured:
            budget.note_replay()
            replays += 1
        elif budget.admits(shape):
            captured.add(shape)
    return len(captured), replays


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 20_000), st.randoms(use_true_random=True))
def test_captures_never_cost_much_more_than_replays_save(lengths, draws):
    captures, replays = captured_among(draws.randrange(lengths) for _ in range(5000))
    assert (captures - FREE_SHAPES) * COST <= replays * SAVING + 5000 * STAKE


def test_common_shapes_all_get_a_graph_in_the_end():
    draws = random.Random(0)
    assert captured_among(draws.randrange(200) for _ in range(20_000))[0] == 200


def test_graphs_stop_when_their_memory_grows_far_past_what_a_step_needs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (70 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2 << 30)
    for reserved, has_room in ((4 << 30, True), (6 << 30, False)):
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda reserved=reserved: reserved)
        assert GraphBudget().has_room_for_more(graph_budget.AT_FIRST_SIGHT) == has_room
