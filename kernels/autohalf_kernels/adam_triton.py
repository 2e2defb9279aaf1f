"""The Triton side of `adam`: each program updates one chunk of one tensor, found through a table of addresses."""

import triton
import triton.language as tl


@triton.jit
def _address(entry_ptr: tl.tensor, start: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry_ptr).to(tl.pointer_type(tl.float32)) + start
    if ALIGNED:  # the compiler cannot see the alignment of a loaded address, and needs it for 16-byte accesses
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _update(
    entry_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    lanes = tl.arange(0, CHUNK)
    param_ptr = _address(entry_ptr, start, ALIGNED) + lanes
    grad_ptr = _address(entry_ptr + 1, start, ALIGNED) + lanes
    exp_avg_ptr = _address(entry_ptr + 2, start, ALIGNED) + lanes
    exp_avg_sq_ptr = _address(entry_ptr + 3, start, ALIGNED) + lanes
    sign, l2, shrink = tl.load(coefficient_ptr), tl.load(coefficient_ptr + 1), tl.load(coefficient_ptr + 2)
    new1, beta2, new2 = tl.load(coefficient_ptr + 3), tl.load(coefficient_ptr + 4), tl.load(coefficient_ptr + 5)
    step_size, correction = tl.load(coefficient_ptr + 6), tl.load(coefficient_ptr + 7)
    eps = tl.load(coefficient_ptr + 8)

    param = tl.load(param_ptr, mask=mask)
    grad = sign * tl.load(grad_ptr, mask=mask) + tl.where(l2 != 0, l2 * param, 0.0)  # a weight may be -inf
    exp_avg = tl.load(exp_avg_ptr, mask=mask)
    exp_avg += new1 * (grad - exp_avg)
    exp_avg_sq = beta2 * tl.load(exp_avg_sq_ptr, mask=mask) + new2 * grad * grad
    param = shrink * param - step_size * exp_avg / (tl.sqrt_rn(exp_avg_sq) * correction + eps)
    tl.store(param_ptr, param, mask=mask)
    tl.store(exp_avg_ptr, exp_avg, mask=mask)
    tl.store(exp_avg_sq_ptr, exp_avg_sq, mask=mask)


@triton.jit
def adam_kernel(
    chunks_ptr: tl.tensor,  # [programs, 2]: tensor, and chunk within it
    table_ptr: tl.tensor,  # [tensors, 6]: four addresses, size, row of coefficients
    coefficients_ptr: tl.tensor,  # [batches, 9]
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    chunk_ptr = chunks_ptr + 2 * tl.program_id(0)
    entry_ptr = table_ptr + 6 * tl.load(chunk_ptr)
    start = tl.load(chunk_ptr + 1).to(tl.int64) * CHUNK
    remaining = tl.load(entry_ptr + 4) - start
    coefficient_ptr = coefficients_ptr + 9 * tl.load(entry_ptr + 5)
    if remaining >= CHUNK:  # a mask that depends on a loaded size would rule out wide accesses
        _update(entry_ptr, coefficient_ptr, start, None, CHUNK, ALIGNED)
    else:
        _update(entry_ptr, coefficient_ptr, start, tl.arange(0, CHUNK) < remaining, CHUNK, ALIGNED)
