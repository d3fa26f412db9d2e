"""Functions of tensors, by name. Each runs compiled and eagerly, and where it can, backward too."""

import torch
import torch.nn.functional as F


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def integers(high, *shape, low=0, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


def special():
    return torch.tensor([[0.0, -0.0, 1.5, -2.5, torch.inf], [-torch.inf, torch.nan, 1e30, 0.5, -7.0]])


def put(x, index, new, adds):
    return x.index_put(index, new, accumulate=adds)


def updated(x, y):
    x = x.clone()
    x[1:4:2, -1] = y[:2]
    x[0] += 1
    x[x > 1] = 0.5
    x.diagonal().mul_(2)
    return x


UNARY = "exp expm1 sin cos tan tanh sigmoid erf atan sinh cosh asinh neg abs relu floor ceil round trunc sign".split()
POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal".split()
ACTIVATIONS = [F.gelu, F.silu, F.elu, F.softplus, F.leaky_relu, F.hardtanh, F.hardswish, F.mish, F.logsigmoid, F.glu]

CASES = {
    "unary": lambda: (
        lambda x: [getattr(x, name)() for name in UNARY] + [getattr(x.abs() + 0.1, name)() for name in POSITIVE],
        rand(5, 7),
    ),
    "activations": lambda: (lambda x: [f(x) for f in ACTIVATIONS] + [F.gelu(x, approximate="tanh")], rand(3, 130)),
    "binary": lambda: (
        lambda x, y: [
            x + y,
            x.sub(y, alpha=2),
            2 - x,
            x / y,
            x**3,
            x**-2,
            2**x,
            x.abs() ** y,
            x.atan2(y),
            x.clamp(0, 1),
        ],
        rand(4, 1, 5),
        rand(3, 1),
    ),
    "integers": lambda: (
        lambda x, y: [
            x // y,
            x % y,
            x.fmod(y),
            x / y,
            x * y,
            x & y,
            x ^ 5,
            ~x,
            x << 2,
            x >> 1,
            x.sum(),
            x > 0.5,
            x.abs(),
        ],
        integers(2**40, 9, low=-(2**40)),
        torch.tensor([3, -3, 7, -7, 1, -1, 2**33, 5, 2]),
    ),
    "promotion": lambda: (
        lambda a, b, c: [
            a + b,
            a * 1.5,
            b + c,
            c + c,
            c & (a > 3),
            a + 250,
            torch.where(c, a, b),
            b.to(torch.int32),
            c.sum(),
        ],
        integers(255, 6, dtype=torch.uint8),
        rand(6, dtype=torch.bfloat16).detach() * 9,
        integers(2, 6).bool(),
    ),
    "special values": lambda: (
        lambda x: [
            x.isnan(),
            x.isinf(),
            x.relu(),
            x.amax(1),
            x.argmax(1),
            x.sort(1)[0],
            x.nan_to_num(),
            x == x,
            x.bool(),
        ],
        special(),
    ),
    "reductions": lambda: (
        lambda x: (
            [x.sum((0, 2)), x.mean(), x.amin(1), *x.max(-1), x.argmin(), x.var(1), x.std(), x.cumsum(1), x.norm(dim=0)]
            + [x.logsumexp(0), (x > 2).any(1), (x > -2).all(), x.softmax(1), x.log_softmax(-1), x.detach().prod(0)]
        ),
        rand(3, 129, 5),
    ),
    "order": lambda: (lambda x: [*x.sort(0, descending=True), *x.topk(3), *x.topk(2, 0, largest=False)], rand(5, 19)),
    "views": lambda: (
        lambda x: (
            [(x * 2).t(), x[1:, ::2] + 1, x.flip(0), x.roll(2, 1), x.repeat(2, 1, 3), x.tril(), *(x + 1).split(4, 1)]
            + [torch.stack([x, -x], 1), F.pad(x, (1, -2, 0, 3), value=4), x.t() + 1, x.unfold(1, 3, 2) * 2, x[2]]
        ),
        rand(5, 7),
    ),
    "indexing": lambda: (
        lambda x, i: (
            [x[i], x[:, i[0], i[1]], x[i[0], :, i[1]], x.gather(1, i.abs()[..., None]), x.index_select(2, i[0].abs())]
            + [
                put(x, (i[0],), x[:3], True),
                x.scatter_add(0, i.abs()[None], x[:1, :2, :3]),
                F.embedding(i.abs(), x[0]),
                F.one_hot(i.abs(), 5),
            ]
        ),
        rand(4, 5, 6),
        torch.tensor([[0, -1, 3], [2, 2, -3]]),
    ),
    "updates": lambda: (updated, rand(5, 5), rand(5)),
    "empty and scalar": lambda: (
        lambda e, s: [
            e + 1,
            e.sum(0),
            torch.cat([e, s.expand(2, 3)]),
            s * 2,
            s.sum(),
            e.t() @ e,
            torch.arange(2, 9, 3) * s,
        ],
        rand(0, 3),
        rand(),
    ),
    "products": lambda: (
        lambda x, w, b: [F.linear(x, w, b), x @ x.mT, w @ w[0], b @ b, torch.einsum("abi,ci->ca", x, w)],
        rand(2, 5, 129),
        rand(7, 129),
        rand(7),
    ),
    "attention": lambda: (
        lambda q, k, m: [
            F.scaled_dot_product_attention(q, k, k, is_causal=True),
            F.scaled_dot_product_attention(q, k, k, m),
        ],
        rand(1, 2, 5, 8),
        rand(1, 2, 5, 8),
        torch.eye(5).bool(),
    ),
    "convolutions": lambda: (
        lambda x, w, b: (
            [F.conv2d(x, w, b, 2, (1, 2), (1, 2), 2), F.conv1d(x[:, :2, 0], w[:, :, 0], padding=1)]
            + [F.conv_transpose2d(x, w[:4], None, 2, 1, 1, 2), F.conv3d(x[:, None], w[:, None])]
        ),
        rand(2, 4, 9, 8),
        rand(6, 2, 3, 2),
        rand(6),
    ),
    "pooling": lambda: (
        lambda x: (
            [*F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x, 2, dilation=2, ceil_mode=True)]
            + [F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)]
            + [F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_avg_pool2d(x, 1), F.max_pool1d(x[0], 2)]
        ),
        rand(2, 3, 7, 10),
    ),
    "resizing": lambda: (
        lambda x: [
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 3), mode="bilinear"),
            F.pad(x, [1] * 4, "reflect"),
        ],
        rand(1, 2, 4, 5),
    ),
    "normalisation": lambda: (
        lambda x, w: (
            [F.layer_norm(x, [4], w, w), F.group_norm(x, 2, w, w), F.batch_norm(x, None, None, w, w, True)]
            + [F.batch_norm(x, w.detach(), w.detach().abs(), w, w), F.rms_norm(x, [4], w), F.normalize(x)]
        ),
        rand(3, 4, 5, 4),
        rand(4),
    ),
    "losses": lambda: (
        lambda x, y: [
            F.cross_entropy(x, y, ignore_index=1),
            F.mse_loss(x, x.flip(0)),
            F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
        ],
        rand(9, 5),
        integers(5, 9),
    ),
}
