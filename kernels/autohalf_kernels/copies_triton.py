"""The Triton side of `copies`: each program copies one chunk of one tensor."""

import triton
import triton.language as tl

from .adam_triton import address
from .halves import QUIET_NAN

_QUIET_NAN = tl.constexpr(QUIET_NAN)


@triton.jit
def _copy(
    entry_ptr: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    FROM_BF16: tl.constexpr,
    TO_BF16: tl.constexpr,
) -> None:
    lanes = tl.arange(0, CHUNK)
    bits = tl.load(address(entry_ptr, start, tl.int16 if FROM_BF16 else tl.int32, ALIGNED) + lanes, mask=mask)
    if FROM_BF16 and not TO_BF16:
        bits = bits.to(tl.int32) << 16
    if TO_BF16 and not FROM_BF16:  # rounded to the nearest even by hand, since Triton's interpreter would truncate
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, _QUIET_NAN, bits)
        bits = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    tl.store(address(entry_ptr + 1, start, tl.int16 if TO_BF16 else tl.int32, ALIGNED) + lanes, bits, mask=mask)


@triton.jit
def copy_kernel(
    chunks_ptr: tl.tensor,  # [programs, 2]: tensor, and chunk within it
    table_ptr: tl.tensor,  # [tensors, 4]: the source's address, the target's, size, and whether the source is bf16
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    TO_BF16: tl.constexpr,
) -> None:
    chunk_ptr = chunks_ptr + 2 * tl.program_id(0)
    entry_ptr = table_ptr + 4 * tl.load(chunk_ptr)
    start = tl.load(chunk_ptr + 1).to(tl.int64) * CHUNK
    remaining, is_bf16 = tl.load(entry_ptr + 2) - start, tl.load(entry_ptr + 3) != 0
    if remaining >= CHUNK:  # a mask that depends on a loaded size would rule out wide accesses
        if is_bf16:
            _copy(entry_ptr, start, None, CHUNK, ALIGNED, True, TO_BF16)
        else:
            _copy(entry_ptr, start, None, CHUNK, ALIGNED, False, TO_BF16)
    else:
        inside = tl.arange(0, CHUNK) < remaining
        if is_bf16:
            _copy(entry_ptr, start, inside, CHUNK, ALIGNED, True, TO_BF16)
        else:
            _copy(entry_ptr, start, inside, CHUNK, ALIGNED, False, TO_BF16)
