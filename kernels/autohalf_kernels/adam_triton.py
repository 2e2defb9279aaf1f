"""The Triton side of `adam`: each program updates one chunk of one tensor, found through a table of addresses."""

import triton
import triton.language as tl

from .halves import QUIET_NAN

_QUIET_NAN = tl.constexpr(QUIET_NAN)


@triton.jit
def address(entry_ptr: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry_ptr).to(tl.pointer_type(TYPE)) + start
    if ALIGNED:  # the compiler cannot see the alignment of a loaded address, and needs it for 16-byte accesses
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _update(
    entry_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    grad_factor: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    HALVES: tl.constexpr,
    BF16_GRADS: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, CHUNK)
    param_ptr = address(entry_ptr, start, tl.int16 if HALVES else tl.float32, ALIGNED) + lanes
    grad_ptr = address(entry_ptr + 1, start, tl.bfloat16 if BF16_GRADS else tl.float32, ALIGNED) + lanes
    exp_avg_ptr = address(entry_ptr + 2, start, tl.float32, ALIGNED) + lanes
    exp_avg_sq_ptr = address(entry_ptr + 3, start, tl.float32, ALIGNED) + lanes
    sign, l2, shrink = tl.load(coefficient_ptr), tl.load(coefficient_ptr + 1), tl.load(coefficient_ptr + 2)
    new1, beta2, new2 = tl.load(coefficient_ptr + 3), tl.load(coefficient_ptr + 4), tl.load(coefficient_ptr + 5)
    step_size, correction = tl.load(coefficient_ptr + 6), tl.load(coefficient_ptr + 7)
    eps = tl.load(coefficient_ptr + 8)

    if HALVES:
        low_ptr = address(entry_ptr + 4, start, tl.int16, ALIGNED) + lanes
        high = tl.load(param_ptr, mask=mask).to(tl.int32)
        param = ((high << 16) + tl.load(low_ptr, mask=mask).to(tl.int32)).to(tl.float32, bitcast=True)
    else:
        param = tl.load(param_ptr, mask=mask)
    grad = sign * grad_factor * tl.load(grad_ptr, mask=mask).to(tl.float32)
    exp_avg, exp_avg_sq = tl.load(exp_avg_ptr, mask=mask), tl.load(exp_avg_sq_ptr, mask=mask)
    grad += tl.where(l2 != 0, l2 * param, 0.0)  # a weight may be -inf
    exp_avg += new1 * (grad - exp_avg)
    exp_avg_sq = beta2 * exp_avg_sq + new2 * grad * grad
    param = shrink * param - step_size * exp_avg / (tl.sqrt_rn(exp_avg_sq) * correction + eps)
    if HALVES:
        bits = tl.where(param == param, param.to(tl.int32, bitcast=True), _QUIET_NAN)
        tl.store(param_ptr, ((bits + 0x8000) >> 16).to(tl.int16), mask=mask)
        tl.store(low_ptr, bits.to(tl.int16), mask=mask)
    else:
        tl.store(param_ptr, param, mask=mask)
    if COPIES:  # rounded to the nearest even by hand, since Triton's interpreter would truncate
        bits = tl.where(param == param, param.to(tl.int32, bitcast=True), _QUIET_NAN)
        copy_ptr = address(entry_ptr + 4, start, tl.int16, ALIGNED) + lanes
        tl.store(copy_ptr, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16), mask=mask)
    tl.store(exp_avg_ptr, exp_avg, mask=mask)
    tl.store(exp_avg_sq_ptr, exp_avg_sq, mask=mask)


@triton.jit
def adam_kernel(
    chunks_ptr: tl.tensor,  # [programs, 2]: tensor, and chunk within it
    table_ptr: tl.tensor,  # [tensors, 7]: five addresses, size, row of coefficients
    coefficients_ptr: tl.tensor,  # [batches, 9]
    grad_factor_ptr: tl.tensor,  # [] or None
    go_ahead_ptr: tl.tensor,  # [] or None
    CHUNK: tl.constexpr,
    ALIGNED: tl.constexpr,
    HALVES: tl.constexpr,
    BF16_GRADS: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    chunk_ptr = chunks_ptr + 2 * tl.program_id(0)
    entry_ptr = table_ptr + 7 * tl.load(chunk_ptr)
    start = tl.load(chunk_ptr + 1).to(tl.int64) * CHUNK
    remaining = tl.load(entry_ptr + 5) - start
    if go_ahead_ptr is not None:  # with nothing remaining, every access is masked
        remaining = remaining * (tl.load(go_ahead_ptr) != 0).to(tl.int64)
    coefficient_ptr = coefficients_ptr + 9 * tl.load(entry_ptr + 6)
    factor = 1.0 if grad_factor_ptr is None else tl.load(grad_factor_ptr)
    if remaining >= CHUNK:  # a mask that depends on a loaded size would rule out wide accesses
        _update(entry_ptr, coefficient_ptr, factor, start, None, CHUNK, ALIGNED, HALVES, BF16_GRADS, COPIES)
    else:
        inside = tl.arange(0, CHUNK) < remaining
        _update(entry_ptr, coefficient_ptr, factor, start, inside, CHUNK, ALIGNED, HALVES, BF16_GRADS, COPIES)
