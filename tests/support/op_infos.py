"""Samples from PyTorch's OpInfo database, as functions of tensors alone."""

import functools
import warnings

import numpy as np
import torch
from torch.utils import _pytree as pytree

from loopwright.aten.sizes import our_type

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def samples_of(name, dtype, most):
    """Return a spread of an operator's samples that eager accepts, each as a function and its tensors."""
    info, found = op_infos()[name], []
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", dtype, set_seed=False) if dtype in info.supported_dtypes("cpu") else ():
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def function(*tensors, leaves=leaves, structure=structure, places=places):
            given = dict(zip(places, tensors, strict=True))
            first, arguments, options = pytree.tree_unflatten(
                [given.get(n, x) for n, x in enumerate(leaves)], structure
            )
            return tuple(x for x in pytree.tree_leaves(info.op(first, *arguments, **options)) if x is not None)

        if places:
            found.append((function, [leaves[n].detach().clone() for n in places]))
    return [found[n] for n in sorted({round(x) for x in np.linspace(0, len(found) - 1, most)})] if found else []


def as_numpy(tensor):
    """Return a copy with the same type and strides."""
    dtype = our_type(tensor.dtype).numpy
    raw = tensor.detach().clone().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return raw.numpy().view(dtype)


def eager(function, tensors):
    with warnings.catch_warnings(action="ignore"):
        return function(*(tensor.clone() for tensor in tensors))


def assert_close(found, expected):
    """Compare NumPy's arrays or tensors with eager's results. A float's error is relative to the largest of them."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        ours = as_numpy(ours) if isinstance(ours, torch.Tensor) else np.asarray(ours)
        assert ours.shape == theirs.shape
        if not theirs.is_floating_point():
            np.testing.assert_array_equal(ours, theirs.numpy())
            continue
        wanted, tolerance = theirs.detach().double().numpy(), TOLERANCES[theirs.dtype]
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(ours.astype(np.float64), wanted, rtol=tolerance, atol=tolerance * min(scale, 30))


def as_one(samples):
    """Join samples into one function, which takes one compilation."""
    samples = [(function, tensors) for function, tensors in samples if _is_accepted(function, tensors)]

    def function(*tensors):
        results, start = [], 0
        for own, given in samples:
            results += own(*tensors[start : start + len(given)])
            start += len(given)
        return tuple(results)

    return function, [tensor for _, tensors in samples for tensor in tensors]


def _is_accepted(function, tensors):
    try:
        eager(function, tensors)
    except (RuntimeError, IndexError):
        return False
    return True
