"""Whether an engine's results are PyTorch's."""

import torch

from opinfo.samples import dtype_of

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
_TF32_TOLERANCE = 3e-3
_WIDER = {torch.float32: torch.float64, torch.float16: torch.float32, torch.bfloat16: torch.float32}


def difference(case, feed, found, wanted):
    """The first one, in words, or `None`. Integers and booleans must be equal."""
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"result {position} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        right = _agrees(case, ours, theirs)
        are_indices = (
            position == len(found) - 1 and theirs.dtype == torch.int64 and (position or "arg" in case.request.operator)
        )
        if not right.all() and are_indices and _names_equal_elements(case, feed[0], ours, theirs):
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
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in (theirs.dtype, dtype_of(case.request), torch.float32))
    tolerance = max(tolerance, _TF32_TOLERANCE) if "tf32" in case.request.flags else tolerance
    # The error of a sum follows the size of its terms, for which the size of a typical result stands.
    finite = theirs[theirs.isfinite()].double()
    typical = 1 if case.is_elementwise or not len(finite) else max(1, float(finite.square().mean().sqrt()))
    return torch.isclose(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _names_equal_elements(case, x, ours, theirs):
    """But for a stable sort, PyTorch leaves open which of several equal elements an index names."""
    if "ties" not in case.request.flags or case.structure.unflatten(case.leaves)[2].get("stable"):
        return False
    for axis in range(x.ndim):
        found, wanted = (places if places.ndim == x.ndim else places.unsqueeze(axis) for places in (ours, theirs))
        fits = all(n == axis or a == b for n, (a, b) in enumerate(zip(found.shape, x.shape, strict=True)))
        inside = all(places.min() >= 0 and places.max() < x.shape[axis] for places in (found, wanted))
        distinct = found.sort(axis)[0].diff(dim=axis).all()
        if fits and inside and distinct and x.gather(axis, found).allclose(x.gather(axis, wanted), 0, 0, True):
            return True
    return False


def _element(case, feed, ours, theirs, place):
    shown = case.is_elementwise and all(x.ndim <= ours.ndim for x in feed)
    at = [f"{x.expand(ours.shape)[place].item():.9g}" for x in feed] if shown else place
    return f"at ({', '.join(map(str, at))}) {ours[place].item()} for {theirs[place].item()}"
