"""A layout follows the tokens through any chain of views, and packed rows get the room that they need."""

import math

import hypothesis
import torch
from hypothesis import strategies as st

from autohalf.runtime.unpadding import rows
from autohalf.runtime.unpadding.capacities import Capacities
from autohalf.runtime.unpadding.layouts import Layout, features


@st.composite
def shapes_of(draw, count):
    shape = []
    while count > 1 and len(shape) < 4:
        shape.append(draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return [*shape, count]


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(1, 4), st.integers(2, 4), st.sampled_from([2, 4, 6]), st.booleans(), st.data())
def test_views_of_packed_rows_are_the_packed_rows_of_the_views(batch, length, width, batch_first, data):
    shape = [batch, length, width] if batch_first else [length, batch, width]
    layout, x = (
        Layout.of_activations(shape, batch_first=batch_first),
        torch.arange(1.0, 1 + math.prod(shape)).view(shape),
    )
    live = torch.tensor(data.draw(st.lists(st.booleans(), min_size=batch * length, max_size=batch * length)))
    plan = rows.plan_rows(live.view(batch, length), data.draw(st.integers(max(1, int(live.sum())), batch * length)))
    packed, kept = rows.pack(x, layout.form, plan), x * (plan.live if batch_first else plan.live.T)[..., None]
    for _ in range(4):
        order = data.draw(st.permutations(range(kept.dim())))
        layout = layout.with_dims([layout.dims[dim] for dim in order])
        packed, kept = packed.permute(0, *(dim + 1 for dim in order)), kept.permute(order)
        if reshaped := layout.reshaped(shape := data.draw(shapes_of(x.numel()))):
            layout, packed, kept = reshaped, packed.reshape(-1, *features(reshaped.dims)), kept.reshape(shape)
        assert torch.equal(rows.unpack(packed, layout.form, plan), kept)
    assert plan.starts[-1] == len(packed) and plan.starts.diff().max() <= length


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(st.tuples(st.integers(2200, 2900), st.integers(0, 600)), max_size=300), st.booleans())
def test_a_few_capacities_hold_every_batch(batches, shapes_vary):
    capacities = Capacities([100.0, 1.0], shapes_vary=shapes_vary)
    for counts in batches:
        rooms = capacities.choose(counts, (4096, 4096))
        assert all(count <= room <= 4096 for count, room in zip(counts, rooms, strict=True))
        assert rooms[0] <= 1.4 * counts[0] and capacities.choose(counts, (4096, 4096)) == rooms
