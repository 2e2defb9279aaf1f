"""What one of eight ranks holds in weights, gradients and AdamW's state for a 1.5B model, with --ddp and with --fsdp.

The other ranks are those of torch's fake process group, whose collectives do nothing: sizes are right, values are not.
"""

import argparse
import gc
import json
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import autohalf

RANKS = 8


def held_bytes() -> int:
    """Of all tensors that Python can reach, and on a GPU of all that is allocated, with DDP's buckets."""
    gc.collect()
    if torch.cuda.is_available():
        return torch.cuda.memory_allocated()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def measure(layers: int, width: int, **settings: bool) -> dict[str, int]:
    os.environ.pop("AUTOHALF_RANK_JOINED", None)
    autohalf.configure(level="O0", **settings)
    before = held_bytes()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        blocks = (nn.TransformerEncoderLayer(width, width // 64, 4 * width) for _ in range(layers))
        model, batch = nn.Sequential(nn.Embedding(width * 32, width), *blocks), torch.zeros(8, 1, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        with autohalf.autocast():
            loss = model(batch).square().mean()
        autohalf.backward(loss)
        optimizer.step()
    found = {"parameters": sum(weight.numel() for weight in model.parameters()), "bytes": held_bytes() - before}
    autohalf.reset()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a model of 10M parameters, for a CPU")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "sharded_memory.json")
    options = parser.parse_args()
    size = (12, 256) if options.small else (48, 1600)
    os.environ.update(WORLD_SIZE=str(RANKS), RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    with mock.patch.object(dist, "new_group", return_value=dist.group.WORLD):  # the ranks meet in the fake one too
        results: dict = {name: measure(*size, **{name: True}) for name in ("ddp", "fsdp")}
    results["share"] = round(results["fsdp"]["bytes"] / results["ddp"]["bytes"], 3)
    print(results)
    options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
