"""The Triton side of `squares`: each program sums one chunk of one tensor."""

import triton
import triton.language as tl

from .adam_triton import address


@triton.jit
def squares_kernel(
    chunks_ptr: tl.tensor,  # [programs, 2]: tensor, and chunk within it
    table_ptr: tl.tensor,  # [tensors, 2]: address and size
    shares_ptr: tl.tensor,  # [programs]
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    chunk_ptr, lanes = chunks_ptr + 2 * tl.program_id(0), tl.arange(0, CHUNK)
    entry_ptr = table_ptr + 2 * tl.load(chunk_ptr)
    start = tl.load(chunk_ptr + 1).to(tl.int64) * CHUNK
    remaining = tl.load(entry_ptr + 1) - start
    pointer = address(entry_ptr, start, tl.bfloat16 if BF16 else tl.float32, ALIGNED) + lanes
    if remaining >= CHUNK:  # a mask that depends on a loaded size would rule out wide accesses
        whole = tl.load(pointer).to(tl.float32)
        tl.store(shares_ptr + tl.program_id(0), tl.sum(whole * whole))
    else:
        rest = tl.load(pointer, mask=lanes < remaining, other=0.0).to(tl.float32)
        tl.store(shares_ptr + tl.program_id(0), tl.sum(rest * rest))
