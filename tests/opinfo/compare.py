"""Whether an engine's results are PyTorch's."""

import torch

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
_TF32_TOLERANCE = 3e-3
_WIDER = {torch.float32: torch.float64, torch.float16: torch.float32, torch.bfloat16: torch.float32}


def difference(case, feed, found, wanted):
    """The first one, in words, or `None`. Integers and booleans must be equal."""
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"result {position} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        right = _agrees(case, ours, theirs)
        if not right.all() and position == 1 and "ties" in case.request.flags and _points_at(feed[0], *found):
            continue
        if not right.all() and theirs.is_floating_point():
            # PyTorch rounds between steps too, so what it gives in a wider type is no less right.
            wider = case.answer([x.to(_WIDER.get(x.dtype, x.dtype)) for x in feed])
            right |= _agrees(case, ours, wider[position].to(theirs.dtype)) if wider else False
        if not right.all():
            return f"result {position} differs in {int((~right).sum())} of {right.numel()}: " + "; ".join(
                _element(case, feed, ours, theirs, tuple(place)) for place in (~right).nonzero().tolist()[:6]
            )
    return None


def _agrees(case, ours, theirs):
    if not theirs.is_floating_point():
        return ours == theirs
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in (theirs.dtype, case.request.dtype, torch.float32))
    tolerance = max(tolerance, _TF32_TOLERANCE) if "tf32" in case.request.flags else tolerance
    # The error of a sum follows the size of its terms, for which the size of a typical result stands.
    finite = theirs[theirs.isfinite()].double()
    typical = 1 if case.request.is_elementwise or not len(finite) else max(1, float(finite.square().mean().sqrt()))
    return torch.isclose(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _points_at(x, values, indices):
    """PyTorch leaves open which of several equal elements an index names."""
    for axis in range(x.ndim):
        along = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
        fits = all(n == axis or a == b for n, (a, b) in enumerate(zip(along.shape, x.shape, strict=True)))
        if fits and along.min() >= 0 and along.max() < x.shape[axis] and along.sort(axis)[0].diff(dim=axis).all():
            picked = x.gather(axis, along).reshape(values.shape)
            if torch.allclose(picked, values, rtol=0, atol=0, equal_nan=True):
                return True
    return False


def _element(case, feed, ours, theirs, place):
    shown = case.request.is_elementwise and all(x.ndim <= ours.ndim for x in feed)
    at = [f"{x.expand(ours.shape)[place].item():.9g}" for x in feed] if shown else place
    return f"at ({', '.join(map(str, at))}) {ours[place].item()} for {theirs[place].item()}"
