"""Allocation against arrivals, as an SVG file."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 720, 400, 64, 20, 570, 348
# Told apart with any kind of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#777777")


def plot(curves: Mapping[str, Sequence[tuple[int, float]]]) -> str:
    """From shortly before the best policy falls behind, since until then it is a diagonal."""
    points = [point for curve in curves.values() for point in curve]
    parting = max(min((x for x, y in curve if x - y > 1), default=0) for curve in curves.values())
    x_low = max(0, parting // 10 * 10 - 10)
    x_high = max(10, -(-max(x for x, _ in points) // 10) * 10)
    shown = [y for x, y in points if x >= x_low]
    y_low, y_high = int(min(shown) // 5 * 5), int(max(shown) // 5 * 5 + 5)

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (x - x_low) / (x_high - x_low), (y - y_low) / (y_high - y_low)
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(
            _BOTTOM - up * (_BOTTOM - _TOP), 1
        )

    def elements() -> Iterator[str]:
        yield f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
        for y in range(y_low, y_high + 1, 5 if y_high - y_low <= 50 else 10):
            height = at(x_low, y)[1]
            yield f'<path d="M{_LEFT} {height}H{_RIGHT}" stroke="#e4e4e4"/>'
            yield _text(_LEFT - 8, height + 4, f"{y}%", 'text-anchor="end"')
        for x in range(x_low, x_high + 1, 10 * (1 + (x_high - x_low) // 100)):
            yield _text(at(x, y_low)[0], _BOTTOM + 20, f"{x}%", 'text-anchor="middle"')
        yield _text(
            (_LEFT + _RIGHT) / 2, _HEIGHT - 10, "GPU capacity arrived", 'text-anchor="middle"'
        )
        yield _text(
            -_BOTTOM / 2,
            18,
            "GPU capacity allocated",
            'text-anchor="middle" transform="rotate(-90)"',
        )
        label_height = 0.0
        ranked = sorted(
            zip(curves.items(), _COLOURS, strict=False), key=lambda each: -each[0][1][-1][1]
        )
        for (name, curve), colour in ranked:
            line = " ".join("{},{}".format(*at(x, y)) for x, y in curve if x >= x_low)
            yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
            label_height = max(label_height + 16, at(*curve[-1])[1] + 4)
            yield _text(_RIGHT + 8, label_height, f"{name} {curve[-1][1]:.2f}%", f'fill="{colour}"')

    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *elements(), "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
