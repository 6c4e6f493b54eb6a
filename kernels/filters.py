"""What the kernels read for the samplers that a plain draw lacks: top-a, tail-free, typical-p, smoothing and Mirostat.

They come after the temperature, top-k, top-p and min-p, so these filters apply those too, and the row is then drawn
from with no filter. Every step works on gaps: `(logit - greatest logit) / temperature`.
"""

import math
import struct
from collections.abc import Sequence

# A row's words, all floats. A gap below -REACH is dropped at once. Smoothing makes of a gap `x`
# `LINEAR * x + SQUARE * x^2 + CUBE * x^3`. MU is infinite without Mirostat.
TEMPERATURE, TOP_K, TOP_P, TOP_A, MIN_P, TFS, TYPICAL_P, REACH, LINEAR, SQUARE, CUBE, MU = range(12)
# The rest are the kernels' own: the greatest logit, the least and greatest gaps kept, and Mirostat's least logit.
TOP, LOW, HIGH, FLOOR = range(12, 16)
FILTER_WORDS = 16

_HOPELESS = 32.0
"""The noise spans less, and a whole vocabulary this far down weighs less than float32 can add to the best token."""
_FARTHEST = 1e9
"""Its cube is finite, and a banned token is beyond it at any temperature."""
_pack = struct.Struct("<12f16x").pack


def pack_filters(
    temperature: float,
    filters: Sequence[float],
    factor: float,
    curve: float,
    mu: float | None,
    draw_temperature: float = 1.0,
) -> bytes:
    """`filters` are the words from TOP_K to TYPICAL_P. `factor` and `curve` are the smoothing's."""
    # Gentle smoothing brings distant tokens back, but beyond a gap of 1 never above `-factor * gap^2`.
    hopeless = _HOPELESS * max(draw_temperature, 1)
    reach = min(max(hopeless, math.sqrt(hopeless / factor)), _FARTHEST) if factor else hopeless
    smoothing = not factor, factor * (curve - 3) / 2, factor * (curve - 1) / 2
    return _pack(temperature, *filters, reach, *smoothing, math.inf if mu is None else mu)


IDLE_FILTERS = pack_filters(1, (0, 1, 0, 0, 1, 1), 0, 1, None)
