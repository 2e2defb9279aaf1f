import pytest
import torch

from autohalf.runtime.params import persistent_alloc


@pytest.mark.gpu
def test_what_lasts_leaves_the_cached_blocks_free_to_be_released():
    torch.cuda.empty_cache()
    like, before = torch.empty(1 << 20, device="cuda"), torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")  # an activation, whose block stays in the cache
    lasting = persistent_alloc.empty_like(like, torch.float32).fill_(3)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 1 << 26 and lasting.sum() == 3 << 20
