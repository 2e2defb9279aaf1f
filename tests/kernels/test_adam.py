import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, SumOfSquares, join, split
from autohalf_kernels.adam import CHUNK, adam_reference

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = st.sampled_from([0, 1, 7, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 5])
GROUP = st.tuples(st.lists(SIZES, min_size=1, max_size=3), st.sampled_from([0.0, 0.1]), st.booleans(), st.booleans())


def check(update, groups, shift=0):
    """Three steps beside torch's optimizer in float64. `shift` puts the tensors off 16-byte boundaries."""
    torch.manual_seed(0)
    batches, twins = [], []
    for sizes, decay, decoupled, maximize in groups:
        params = [torch.randn(size + shift, device=DEVICE)[shift:] for size in sizes]
        zeros = [[torch.zeros_like(param) for param in params] for _ in range(2)]
        batches.append(
            AdamBatch(AdamSettings(0, 0.01, 0.9, 0.999, 1e-8, decay, decoupled, maximize), params, [], *zeros)
        )
        kind = torch.optim.AdamW if decoupled else torch.optim.Adam
        twins.append(kind([param.double() for param in params], lr=0.01, weight_decay=decay, maximize=maximize))
    for step in (1, 2, 3):
        for batch, twin in zip(batches, twins, strict=True):
            batch.settings = batch.settings._replace(step=step)
            batch.grads = [torch.randn_like(param) for param in batch.params]
            for param, grad in zip(twin.param_groups[0]["params"], batch.grads, strict=True):
                param.grad = grad.double()
            twin.step()
        update(batches)
    for batch, twin in zip(batches, twins, strict=True):
        for (param, _, *moments), wide in zip(batch.quadruples(), twin.param_groups[0]["params"], strict=True):
            expected = [wide, twin.state[wide]["exp_avg"], twin.state[wide]["exp_avg_sq"]]
            torch.testing.assert_close([t.double() for t in (param, *moments)], expected, rtol=1e-5, atol=1e-6)


@settings(max_examples=15)
@given(groups=st.lists(GROUP, min_size=1, max_size=2), shift=st.integers(0, 1))
def test_kernel_matches_float64(groups, shift):
    check(MultiTensorAdam().step, groups, shift)


def test_reference_matches_float64():
    check(lambda batches: list(map(adam_reference, batches)), [([5, 300], 0.1, True, False), ([9], 0.1, False, True)])


def test_memory_beside_a_tensor_is_untouched():
    buffers = [torch.ones(20, device=DEVICE) for _ in range(4)]
    batch = AdamBatch(AdamSettings(1, 0.1, 0.5, 0.5, 1e-8, 0.1, True), *([buffer[4:11]] for buffer in buffers))
    batch.grads[0].fill_(3)
    MultiTensorAdam().step([batch])
    assert all((buffer[:4] == 1).all() and (buffer[11:] == 1).all() and (buffer[4:11] != 1).all() for buffer in buffers)


@pytest.mark.parametrize("go_ahead", [0.0, 1.0])
def test_a_flag_on_the_device_skips_the_step(go_ahead):
    weight, grad, *moments = (torch.ones(CHUNK + 5, device=DEVICE) for _ in range(4))
    batch = AdamBatch(AdamSettings(1, 0.1, 0.5, 0.5, 1e-8, 0.1, True), [weight], [3 * grad], *([m] for m in moments))
    MultiTensorAdam().step([batch], go_ahead=torch.tensor(go_ahead, device=DEVICE))
    assert all(((tensor == 1) != bool(go_ahead)).all() for tensor in (weight, *moments))


@pytest.mark.gpu
def test_many_large_tensors_take_one_launch():
    kernel = MultiTensorAdam()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check(kernel.step, [([1_000_003] * 40, 0.1, True, False), ([77] * 300, 0.0, True, False)])
    assert sum(event.count for event in profile.key_averages() if "adam_kernel" in event.key) == 3


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=50))
def test_halves_lose_nothing(bits):
    full = torch.tensor([*bits, 0x7FFFFFFF, 0x7F7FFFFF, 0x3F808000, -1], dtype=torch.int32).view(torch.float32)
    high, low = split(full)
    torch.testing.assert_close(join(high, low), full, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(high.isnan(), full.isnan())
    ordinary = full.abs() < 1e38
    assert ((high.float() - full).abs() <= (full.bfloat16().float() - full).abs())[ordinary].all()


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_halves_take_the_same_clipped_steps_as_fp32(use_kernel, grad_dtype):
    """The steps are a thousandth of what bf16 can tell apart."""
    torch.manual_seed(0)
    weights = [1 + torch.rand(size, device=DEVICE) for size in (7, CHUNK + 5)]
    grads, factor = [torch.randn_like(w).to(grad_dtype) for w in weights], torch.tensor(0.3, device=DEVICE)
    twins = [weight.double() for weight in weights]
    twin = torch.optim.AdamW(twins, lr=1e-5, eps=0.1, weight_decay=0.1)
    highs, lows = map(list, zip(*map(split, weights), strict=True))
    moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
    for step in range(1, 6):
        batch = AdamBatch(AdamSettings(step, 1e-5, 0.9, 0.999, 0.1, 0.1, True), highs, grads, *moments, lows)
        MultiTensorAdam().step([batch], factor) if use_kernel else adam_reference(batch, factor)
        for wide, grad in zip(twins, grads, strict=True):
            wide.grad = 0.3 * grad.double()
        twin.step()
    for high, low, wide, start in zip(highs, lows, twins, weights, strict=True):
        assert (wide - start).abs().mean() > 1e-5
        torch.testing.assert_close(join(high, low).double(), wide, rtol=0, atol=1e-6)


@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shift", [0, 1])
def test_copies_are_the_rounded_master_weights(use_kernel, grad_dtype, shift):
    """Some weights get no gradient, and so stay exactly between two bf16 numbers, where rounding goes to the even one."""
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-8], device=DEVICE)
    weights = [torch.cat([ties, torch.randn(size, device=DEVICE)]) for size in (3, CHUNK + 1)]
    twins, buffers = [w.clone() for w in weights], [w.new_full([len(w) + 9], 7, dtype=torch.bfloat16) for w in weights]
    copies = [buffer[shift : shift + len(weight)] for buffer, weight in zip(buffers, weights, strict=True)]
    moments, kernels = [[torch.zeros_like(w) for w in weights] for _ in range(4)], [MultiTensorAdam() for _ in range(2)]
    for step in (1, 2):
        grads = [torch.cat([0 * ties, torch.randn_like(w[len(ties) :])]).to(grad_dtype) for w in weights]
        chosen = AdamSettings(step, 0.01, 0.9, 0.999, 1e-8, 0.0, True)
        batches = (
            AdamBatch(chosen, weights, grads, *moments[:2], copies=copies),
            AdamBatch(chosen, twins, grads, *moments[2:]),
        )
        for kernel, batch in zip(kernels, batches, strict=True):
            kernel.step([batch]) if use_kernel else adam_reference(batch)
        torch.testing.assert_close(weights, twins)
        torch.testing.assert_close(copies, [weight.bfloat16() for weight in weights], rtol=0, atol=0)
    assert all((buffer[:shift] == 7).all() and (buffer[shift - 9 :] == 7).all() for buffer in buffers)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 1, 77, 8192, 20001]), min_size=1, max_size=4), st.booleans(), st.integers(0, 1))
def test_sum_of_squares_matches_float64(sizes, is_bf16, shift):
    tensors = [
        torch.randn(size + shift, device=DEVICE).to(torch.bfloat16 if is_bf16 else torch.float32)[shift:]
        for size in sizes
    ]
    expected = torch.cat(tensors).double().square().sum()
    torch.testing.assert_close(SumOfSquares()(tensors).double(), expected, rtol=1e-5, atol=0)
