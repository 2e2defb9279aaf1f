import pytest
import torch

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.data import h2d_prefetch


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"non_blocking": True}, {"non_blocking": True, "dtype": torch.float64}])
def test_a_step_waits_for_a_copy_that_is_still_under_way(options):
    autohalf.configure(overlap=True)
    batch = torch.zeros(1 << 20).pin_memory()
    for value in (1, 2, 3):
        for stream in runtime.part(h2d_prefetch._CopyStreams).values():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**8)
        assert autohalf.async_copy(batch.fill_(value)).to("cuda", **options).mean().item() == value
    assert runtime.part(h2d_prefetch._CopyStreams)
