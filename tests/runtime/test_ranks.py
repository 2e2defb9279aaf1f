import subprocess
import sys

import pytest

from helpers import convert, user_environment, write

SCRIPT = """
import sys, torch
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(rank)
moved = []
for step in range(9):
    before = model.module.weight.clone()
    optimizer.zero_grad()
    with model.no_sync():
        (model(torch.randn(8, 4)).square().mean() * (1e8 if (rank, step) == (1, 6) else 1)).backward()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    moved.append(not torch.equal(before, model.module.weight))
print([step for step in range(9) if not moved[step]], model.module.weight.tolist())
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_an_overflow_on_one_rank_skips_the_step_on_all(project):
    write({"train.py": SCRIPT})
    convert(dtype="fp16")
    options = {"env": user_environment(GLOO_SOCKET_IFNAME="lo"), "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "train.py", rank, project / "meeting"], **options) for rank in "01"]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second and first.startswith("[6] ")
