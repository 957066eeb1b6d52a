"""Attention written out in its inputs' dtype, sharing nothing with the library."""

import torch
import torch.nn.functional as F


def rotate(x, positions, base=10000.0, width=None):
    """Turn channels i and i + width/2, as one complex number, by position × frequency."""
    dtype = x.dtype
    x = x.double()
    half = (width or x.shape[-1]) // 2
    frequencies = base ** (-torch.arange(half).double() / half)
    angles = positions.double()[..., None, :, None] * frequencies
    pairs = torch.complex(x[..., :half], x[..., half : 2 * half])
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1).to(dtype)


def weigh(scores, mask, v, extra_score=None):
    if mask is not None and mask.is_floating_point():
        scores = scores + mask.to(scores.dtype)
    elif mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    # The softmax is in float32 at least, as in transformers' eager attention.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if extra_score is not None:  # of one more key, whose value is zero
        scores = F.pad(scores, (0, 1), value=extra_score)
        v = F.pad(v, (0, 0, 0, 1))
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    return (weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)).to(v.dtype) @ v


def attention(q, k, v, mask, scale, softcap=None, extra_score=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    return weigh(scores, mask, v, extra_score)


def causal(length, window=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance >= 0) & (distance < (window or length))


def grouped_query(weights, x, positions, mask, head_dim):
    q, k, v = (
        (x @ weights[f"{n}_proj.weight"].T).unflatten(2, (-1, head_dim)).transpose(1, 2)
        for n in "qkv"
    )
    out = attention(rotate(q, positions), rotate(k, positions), v, mask, head_dim**-0.5)
    return out.transpose(1, 2).flatten(2) @ weights["o_proj.weight"].T


def leaves(state, dtype=None):
    return {
        name: value.detach().to(dtype or value.dtype, copy=True).requires_grad_()
        for name, value in state.items()
    }


def with_gradients(function, tensors, dtype=None):
    """The result of `function(tensors)` in `dtype`, and a gradient for each of them."""
    tensors = leaves(tensors, dtype)
    out = function(tensors)
    gradients = torch.autograd.grad(out.sin().sum(), list(tensors.values()), materialize_grads=True)
    return {"out": out} | dict(zip(tensors, gradients, strict=True))
