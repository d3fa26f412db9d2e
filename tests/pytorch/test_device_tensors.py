"""Tensors on the neuron device against the CPU's: views, updates, errors, and that gathering cannot be seen."""

import copy
import io
import math
import os
import pickle
import random
import threading

import opentrn
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import torch_neuronx  # noqa: E402
from opentrn._torch.device import operation, pending  # noqa: E402
from torch.nn import functional  # noqa: E402

pytestmark = pytest.mark.usefixtures("on_the_chip")


def on_both(function, *arguments, **tolerances):
    expected = function(*copy.deepcopy(arguments))
    got = function(*(each.to("neuron") if isinstance(each, torch.Tensor) else each for each in arguments))
    torch.testing.assert_close(got, expected, check_device=False, equal_nan=True, **tolerances)


def some_view(x, dice):
    for _ in range(dice.randrange(4)):
        n = dice.randrange(x.ndim)
        start = dice.randrange(x.shape[n])
        x = dice.choice(
            [
                x.transpose(0, n),
                x.movedim(n, 0)[start :: dice.randint(1, 3)].movedim(0, n),
                x.narrow(n, 0, start + 1),
                x.select(n, start) if x.ndim > 1 else x[None],
                x.diagonal(0, 0, -1) if x.ndim > 1 else x,
                x.view(-1) if x.is_contiguous() else x,
            ]
        )
    return x


@pytest.mark.parametrize("seed", range(600 if os.environ.get("OPENTRN_EVERY") else 12))
def test_views_and_updates_alias_as_on_the_cpu(seed):
    def program(start):
        dice = random.Random(seed)
        tensors, seen = [start, start * 2], []
        for _ in range(24):
            x = some_view(dice.choice(tensors), dice)
            action = dice.randrange(8)
            if action == 0:
                x.add_(dice.randrange(9))
            elif action == 1:
                x.fill_(dice.randrange(9))
            elif action == 2:
                x.copy_(torch.arange(x.numel()).view(x.shape))
            elif action == 3:
                x.copy_(x.flip(0))
            elif action == 4:
                torch.neg(x.clone(), out=x)
            elif action == 5:
                seen.append(x.cpu().clone())
            elif action == 6:
                seen.append(x.unfold(0, min(len(x), 2), 1).expand(2, *[-1] * (x.ndim + 1)) + 1)
            else:
                tensors.append(x - 1)
        return [*tensors, *seen]

    dtype = [torch.float32, torch.bfloat16, torch.int64][seed % 3]
    on_both(program, torch.arange(120).view(4, 5, 6).to(dtype), rtol=0, atol=0)
    with pending.as_one_graph():
        on_both(program, torch.arange(120).view(4, 5, 6).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_gathering_changes_no_bit(dtype, monkeypatch):
    def program():
        torch.manual_seed(0)
        x, y = torch.randn(2, 33, 130, dtype=dtype, device="neuron")
        z = (x * y + x) / 3 - y * 1.001
        z = functional.dropout(z.float().to(torch.bfloat16).to(dtype).exp().log() * 7 * 0.1)
        return (z + 100 - 100).cpu(), ((z @ y.T + 1).softmax(-1) * 3).sum(0).cpu(), (z / y.abs().sqrt()).cpu()

    with opentrn.reports() as gathered:
        expected = program()
    monkeypatch.setattr(operation, "is_blocking", True)
    with opentrn.reports() as singly:
        torch.testing.assert_close(program(), expected, rtol=0, atol=0, equal_nan=True)
    assert len(singly) > 5 * len(gathered)


def test_bf16_is_rounded_after_every_operation():
    on_both(lambda x: (x + 256 - 256) * x + x, torch.randn(500).bfloat16(), rtol=0, atol=0)


def test_a_source_may_change_after_it_was_read():
    host = torch.ones(4)
    x = host.to("neuron")
    doubled = x * 2
    host.zero_()
    x[1:3] = torch.tensor([5.0, 6.0])
    tripled = x * 3
    x.copy_(host)
    assert (doubled.tolist(), tripled.tolist(), x.tolist()) == ([2] * 4, [3, 15, 18, 3], [0] * 4)


@pytest.mark.filterwarnings("ignore:the neuron device computes float64")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_source_may_be_freed_after_it_was_read(dtype):
    for _ in range(20):
        computed = torch.ones(2, dtype=dtype, device="neuron")
        torch.neuron.synchronize()
        total = computed * 2
        del computed
        for n in range(8):
            total = total + torch.full([2], n, dtype=dtype).to("neuron")
        assert total.tolist() == [30, 30]


def test_a_parameter_and_its_copy_part_ways():
    for through in (lambda x: x.detach(), lambda x: x.detach().numpy()):
        kept, viewed = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))
        alias = through(viewed)
        copies = [each.detach() for each in (kept.to("neuron"), viewed.to("neuron"), kept.to("neuron"))]
        copies[2][:2] = 7
        assert copies[2].tolist() == [7, 7, 1, 1] and kept.tolist() == [1] * 4
        alias[:] = 0
        through(kept)[:] = 0
        assert [each.tolist() for each in copies[:2]] == [[1] * 4] * 2


def test_storages_are_shared_resized_and_reinterpreted():
    def program(x):
        bits = (x * 2).view(torch.int32) + 1
        grown = x.clone()
        view = grown[:2]
        grown.resize_(12)[6:] = 0
        view += 1
        other = x.new_empty(0).set_(grown.untyped_storage(), 1, (2, 2), (3, 1)).mul_(2)
        return bits, grown, other, x.view(torch.uint8)[::4] + 1

    on_both(program, torch.arange(6.0))
    x = torch.ones(8, device="neuron")
    before = torch.neuron.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.neuron.memory_allocated() == torch.accelerator.memory_allocated() == before - 32
    with pytest.raises(RuntimeError, match="resized to 0"):
        x + 1
    x.untyped_storage().resize_(32)
    assert x.fill_(2).sum() == 16


def test_results_have_the_strides_of_the_cpus():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    on_both(lambda x: (x + 1, x.clone(), x.half(), x[..., ::2].sin(), x.contiguous()), x, check_stride=True)


def test_results_follow_the_default_type_and_that_of_out():
    def program(x):
        first = x / 2
        torch.set_default_dtype(torch.bfloat16)
        try:
            second = x / 2
        finally:
            torch.set_default_dtype(torch.float32)
        return first, second, torch.sum(second, 0, out=first.new_empty(())), torch.cumsum(second, 0, out=first + 1)

    on_both(program, torch.tensor([512, 2]), rtol=0, atol=0)


def test_a_slice_of_a_storage_is_refused():
    with pytest.raises(opentrn.UnsupportedError, match="slice of a storage"):
        torch.ones(4, device="neuron").untyped_storage()[1:].tolist()


def test_sizes_that_depend_on_values():
    def program(x):
        y = x.clone()
        y[x < 0] = x[x < 0] * 2
        counts = (x[0] > 0).long() * 2
        return y, x.nonzero(), x[:, x[0] > 0], x[x > 9], x.repeat_interleave(counts, 1), counts.bincount()

    on_both(program, torch.randn(3, 7).relu() - torch.randn(3, 7).relu())


def test_numbers_and_positions_compile_nothing_new(on_the_chip):
    cache, table = torch.zeros(2, 40, 3, device="neuron"), torch.randn(40, 3).to("neuron")
    counts = []
    for position in range(2, 30):
        cache[:, position] = table[position] * (0.5**position) + torch.arange(position, position + 3, device="neuron")
        (cache * 2)[:, position].masked_fill(table[position] > position, -position).tolist()
        counts.append(len({report["program"]["digest"] for report in on_the_chip}))
    assert counts[-1] == counts[8]
    torch.testing.assert_close(cache[1, 29].cpu(), torch.arange(29.0, 32))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, i: x[i],
        lambda x, i: functional.embedding(i, x),
        lambda x, i: x.index_put_([i], x[0] + 1),
        lambda x, i: x.index_add_(0, -i // 9, x[:2]),
        lambda x, i: functional.cross_entropy(x[:2], i),
        lambda x, i: i % (i - 1),
        lambda x, i: x @ x,
        lambda x, i: x @ x.T.half(),
        lambda x, i: i.add_(0.5),
        lambda x, i: x.half().masked_fill(x > 0, -1e9),
        lambda x, i: i.byte().clamp_min(256),
        lambda x, i: functional.pad(x.half(), (1, 0), value=-1e9),
        lambda x, i: i**-1,
        lambda x, i: functional.scaled_dot_product_attention(x, x[:2], x[:2], i[None]),
        lambda x, i: x[0].add_(x),
        lambda x, i: x[0].expand(2, 3).mul_(2),
        lambda x, i: x.multinomial(1) + (-x).multinomial(1),
    ],
)
def test_an_error_is_raised_by_its_own_call_and_changes_nothing(mistake):
    with pytest.raises((IndexError, RuntimeError)) as expected:
        mistake(torch.ones(8, 3), torch.tensor([1, 9]))
    x = torch.zeros(8, 3, device="neuron") + 1
    with pytest.raises(expected.type) as caught:
        mistake(x, torch.tensor([1, 9], device="neuron"))
    if isinstance(caught.value, opentrn.ProgramError):
        assert f"{__file__}:{mistake.__code__.co_firstlineno}" in str(caught.value)
    assert x.eq(1).all()


def test_tensors_on_two_devices_do_not_mix():
    x = torch.ones(2, device="neuron")
    index = x.long()
    for mix in (x.add, lambda host: host[index], lambda host: index.index_put([index], host)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(torch.arange(2))
    assert (x + torch.tensor(2.0))[torch.tensor([1])].tolist() == [3]


@pytest.mark.filterwarnings("ignore:the neuron device computes float64")
def test_a_graph_that_fails_takes_only_its_own_results():
    innocent = torch.ones(2, device="neuron") + 1
    lost = torch.tensor([1e300], dtype=torch.float64, device="neuron") / 2
    with pytest.raises(opentrn.InputError, match=r"1e\+300"):
        torch.neuron.synchronize()
    assert innocent.tolist() == [2, 2]
    with pytest.raises(opentrn.InputError, match="earlier error"):
        lost.cpu()


def test_the_cpus_part_is_reported_and_strict_mode_forbids_it(on_the_chip, monkeypatch):
    x = torch.tensor([3.0, 1.0, 3.0], device="neuron")
    torch_neuronx.clear_op_tracking()
    assert (x + 1).unique().tolist() == [2, 4]
    assert (torch_neuronx.get_fallback_ops(), torch_neuronx.get_executed_ops()) == (["aten::_unique2"], ["aten::add"])
    [fallback] = on_the_chip.pop()["fallbacks"]
    assert f"the CPU ran aten._unique2.default, from {__file__}" in fallback["why"]
    monkeypatch.setenv("OPENTRN_STRICT", "1")
    with pytest.raises(opentrn.UnsupportedError, match="_unique2"):
        x.unique()
    with pytest.raises(opentrn.UnsupportedError, match="a conversion"):
        x.to(torch.float8_e8m0fnu)


def test_the_cpus_random_numbers_follow_a_generator(on_the_chip):
    rates = torch.full([20], 9.0, device="neuron")
    draws = [torch.poisson(rates, torch.Generator("neuron").manual_seed(seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    on_the_chip.clear()


def test_random_numbers_follow_seeds_states_and_generators():
    def draw(**named):
        return torch.randn(4097, device="neuron", **named).cpu()

    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.neuron.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), host_state) and abs(first @ second) < 300
    assert [first.mean(), first.std()] == pytest.approx([0, 1], abs=0.05)
    torch.neuron.set_rng_state(state)
    with torch.random.fork_rng():
        assert torch.equal(draw(), first)
    generator = torch.Generator("neuron").manual_seed(1)
    assert torch.equal(draw(generator=generator), first) and torch.equal(draw(), first)
    assert torch.equal(draw(generator=pickle.loads(pickle.dumps(generator))), second)
    assert generator.device.type == "neuron" and isinstance(generator, torch.Generator)


def test_distributions():
    torch.manual_seed(0)
    chances = torch.tensor([0.1, 0.0, 0.6, 0.3], device="neuron")
    for draws in (chances.multinomial(4000, True), chances.expand(4000, 4).multinomial(1).view(-1)):
        assert (draws.bincount() / 4000).tolist() == pytest.approx(chances.tolist(), abs=0.025) and 1 not in draws
    order = torch.randperm(300, device="neuron").tolist()
    assert sorted(order) == list(range(300)) != order
    assert set(torch.randint(-2, 3, [200], device="neuron").tolist()) == {-2, -1, 0, 1, 2}
    assert chances.new_empty(4000).exponential_(2).mean().item() == pytest.approx(0.5, abs=0.03)


def test_saving_loading_and_copying_keep_views():
    x = torch.arange(12.0, device="neuron").view(3, 4) + 1
    file = io.BytesIO()
    torch.save([x, x[1:].T], file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu")]
    assert [pair[0].device.type for pair in loaded] == ["neuron", "cpu"]
    for whole, part in [*loaded, copy.deepcopy([x, x[1:].T])]:
        part.zero_()
        assert whole.sum() == 10
    assert x.sum() == pickle.loads(pickle.dumps(x)).sum() == 78
    assert repr(x[0]) == "tensor([1., 2., 3., 4.], device='neuron:0')"


def test_special_values():
    x = torch.tensor([0.0, -0.0, 1e-20, -1e-4, 0.3, -0.9, 0.999999, 1, -1, 2, 3e38, math.inf, -math.inf, math.nan])
    on_both(
        lambda x: [x.erfinv(), x.signbit(), x.hypot(x.flip(0)), x.fmax(x.flip(0)), *x.cummax(0)], x, rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("count", [1, 1024, 1025, 2048])
def test_searching(count):
    def program(edges, x):
        return torch.searchsorted(edges, x), torch.searchsorted(edges[0], x, right=True), torch.isin(x, edges[1])

    x = torch.tensor([[-9, 0, 0.5, 1, math.nan], [9, -1, 3, 0.25, math.inf]])
    on_both(program, torch.randn(2, count).round(decimals=1).sort().values, x)


def test_complex_numbers_and_fourier_transforms():
    def program(x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        turned = spectrum.conj() * torch.polar(x[:, :4].abs(), x[:, 3:]) / (1 + 2j)
        turned.imag.mul_(2)
        signal = torch.fft.irfft(turned @ turned.mH @ turned, 7)
        return (
            signal,
            turned.angle(),
            torch.view_as_real(torch.fft.ifft(turned, dim=0)),
            torch.autograd.grad(signal[1, 2], x),
        )

    on_both(program, torch.randn(5, 7, requires_grad=True), rtol=1e-4, atol=1e-4)


def test_linear_algebra():
    def program(a):
        square, linalg = a @ a.mT + torch.eye(3, device=a.device), torch.linalg
        left, sizes, right = linalg.svd(a, full_matrices=False)
        values, vectors = linalg.eigh(square)
        factors = [*linalg.qr(a.mT), *linalg.lu(a), linalg.cholesky(square), sizes, values, vectors.abs()]
        results = [*factors, left @ right, linalg.solve(square, a), linalg.inv(square), *linalg.slogdet(a[..., :3])]
        results += [linalg.det(a[..., :3] + 1), linalg.solve(a[..., :3] + 1, a), linalg.solve(a[..., 2:], a)]
        return results, torch.autograd.grad(sum(each.sin().sum() for each in results), a)

    on_both(program, torch.randn(2, 3, 5, requires_grad=True), rtol=1e-3, atol=1e-3)
    for function in (torch.linalg.cholesky, torch.linalg.inv):
        with pytest.raises(torch.linalg.LinAlgError):
            function(torch.zeros(2, 2, device="neuron"))


def test_threads_share_the_device():
    totals = [torch.zeros(3, device="neuron", requires_grad=True) for _ in range(3)]
    threads = [threading.Thread(target=lambda x=x: [(x * 2).sum().backward() for _ in range(20)]) for x in totals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.grad.tolist() for x in totals] == [[40] * 3] * 3


def test_the_accelerator_interface(on_the_chip):
    assert torch.accelerator.current_accelerator().type == "neuron" and torch.accelerator.device_count() == 1
    start, end = (torch.neuron.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.neuron.stream(torch.neuron.Stream()), torch.neuron.device(0), torch.device("neuron"):
        x = torch.ones(3).to("neuron:1", non_blocking=True) + torch.tensor([1, 2, 3])
    assert not on_the_chip
    torch.accelerator.synchronize()
    end.record()
    assert on_the_chip and start.elapsed_time(end) > 0 and x.is_neuron
    assert x.to("cpu", non_blocking=True).pin_memory().neuron().tolist() == [2, 3, 4]
    assert torch.neuron.get_device_properties(0).total_memory == 24 << 30
