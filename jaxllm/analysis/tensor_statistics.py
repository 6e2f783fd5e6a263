"""Exact statistics of a tensor that is read a block at a time.

A 16-bit tensor has only 65,536 values, so counting them gives everything. A float32 one is counted by its upper
halves, and read once more for its moments and for the lower halves of its quantiles.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

QUANTILES = (0, 0.001, 0.01, 0.25, 0.5, 0.75, 0.99, 0.999, 1)
Blocks = Callable[[], Iterator[np.ndarray]]
_HALVES = np.arange(2**16, dtype=np.uint32)
_ASCENDING = np.concatenate([_HALVES[: 2**15 - 1 : -1], _HALVES[: 2**15]])  # the sign bit reverses the order


def count_values(blocks: Blocks) -> np.ndarray:
    """By their upper 16 bits. The counts of a tensor's parts add up to those of the whole."""
    counts = np.zeros(2**16, np.int64)
    for block in blocks():
        counts += np.bincount(
            block.view(np.uint32) >> 16 if block.itemsize == 4 else block.view(np.uint16), minlength=2**16
        )
    return counts


def statistics(counts: np.ndarray, dtype: np.dtype, blocks: Blocks) -> dict[str, Any]:
    """Of the finite values, in float64. Quantiles are stored values, as NumPy's "inverted_cdf" gives them."""
    wide = dtype.itemsize == 4
    with np.errstate(invalid="ignore"):
        values = (_ASCENDING << 16 if wide else _ASCENDING.astype(np.uint16)).view(dtype).astype(np.float64)
    counts, finite = counts[_ASCENDING], np.isfinite(values)
    total, nans, infs = (int(counts[which].sum()) for which in (finite, np.isnan(values), np.isinf(values)))
    halves, values, counts = _ASCENDING[finite], values[finite], counts[finite]
    ranks, ends = [max(math.ceil(total * share) - 1, 0) for share in QUANTILES], counts.cumsum()
    bins = np.searchsorted(ends, ranks, side="right").clip(max=len(ends) - 1)
    # Moments are taken about a centre near enough to the mean that shifting them cancels nothing.
    centre, quantiles = values[bins[QUANTILES.index(0.5)]] if total else 0.0, values[bins]
    if wide:
        sums, lower, centre, hidden = _second_pass(blocks, halves[bins])
        within = zip(halves[bins], ranks - (ends - counts)[bins], strict=True)
        quantiles = np.array([_value_at(half, rank, lower[half]) for half, rank in within])
        nans, infs = nans + hidden, infs - hidden
    else:
        away = (values - centre)[counts > 0]
        sums = np.cumprod([counts[counts > 0], away, away, away, away], axis=0)[1:].sum(axis=1)
    if not total:
        return {
            "count": nans + infs,
            "nan": nans,
            "inf": infs,
            **dict.fromkeys(("mean", "std", "rms", "kurtosis", "quantiles")),
        }
    shift, second, third, fourth = (sums / total).tolist()
    mean, variance = float(centre) + shift, max(second - shift**2, 0) if quantiles[0] < quantiles[-1] else 0.0
    fourth += -4 * shift * third + 6 * shift**2 * second - 3 * shift**4
    return {
        "count": total + nans + infs,
        "nan": nans,
        "inf": infs,
        "mean": mean,
        "std": math.sqrt(variance),
        "rms": math.sqrt(variance + mean**2),
        "kurtosis": fourth / variance**2 - 3 if variance else None,
        "quantiles": dict(zip(map(str, QUANTILES), quantiles.tolist(), strict=True)),
    }


def _second_pass(blocks: Blocks, halves: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray], float, int]:
    """Sums of powers about a centre, the lower halves under each of `halves`, and the NaNs that passed for infinite."""
    sums, lower, hidden, centre = np.zeros(4), {half: np.zeros(2**16, np.int64) for half in halves}, 0, None
    for block in blocks():
        bits, finite = block.view(np.uint32), block[np.isfinite(block)].astype(np.float64)
        hidden += int((np.isnan(block) & (bits >> 16 & 0x7FFF == 0x7F80)).sum())
        for half, counts in lower.items():
            counts += np.bincount(bits[bits >> 16 == half] & 0xFFFF, minlength=2**16)
        if len(finite):
            centre = finite.mean() if centre is None else centre
            away = finite - centre
            squares = away * away
            sums += (away.sum(), squares.sum(), squares @ away, squares @ squares)
    return sums, lower, centre or 0.0, hidden


def _value_at(half: int, rank: int, lower: np.ndarray) -> float:
    order = _HALVES[::-1] if half >> 15 else _HALVES
    at = min(int(np.searchsorted(lower[order].cumsum(), rank, side="right")), 2**16 - 1)
    return float(np.uint32(half << 16 | order[at]).view(np.float32))
