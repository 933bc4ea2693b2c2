"""Plots the learning-rate finder's losses as a self-contained SVG file."""

import math
from collections.abc import Sequence

from kcv_train.reporting import charts, formatting

_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 44, 630, 300


def svg(
    learning_rates: Sequence[float],
    losses: Sequence[float],
    smooth: Sequence[float],
    suggestion: float,
) -> str:
    # The loss at the end can be enormous, and would flatten the part that matters.
    start = max(losses[: len(losses) // 4 + 1])
    y_axis = charts.linear_axis(min(losses), min(max(losses), 2 * start - min(losses)))
    low, high = min(learning_rates[0], suggestion), learning_rates[-1]
    powers = range(math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(high) + 1e-9) + 1)
    x_axis = charts.Axis(low, high, [10.0**power for power in powers], logarithmic=True)

    def x(learning_rate: float) -> float:
        return round(_WIDTH * x_axis.place(learning_rate) / 100, 1)

    def y(loss: float) -> float:
        return round(_HEIGHT * (1 - min(y_axis.place(loss), 1000) / 100), 1)

    def line(values: Sequence[float], colour: str, width: float) -> str:
        points = " ".join(
            f"{x(learning_rate)},{y(v)}"
            for learning_rate, v in zip(learning_rates, values, strict=True)
        )
        return f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>'

    parts = [
        *(
            f'<path d="M0 {y(tick)}H{_WIDTH}" stroke="#e4e4e4"/>'
            f'<text x="-8" y="{y(tick) + 4}" text-anchor="end">{formatting.number(tick)}</text>'
            for tick in y_axis.ticks
        ),
        *(
            f'<path d="M{x(tick)} 0V{_HEIGHT}" stroke="#e4e4e4"/>'
            f'<text x="{x(tick)}" y="{_HEIGHT + 18}">{tick:g}</text>'
            for tick in x_axis.ticks
        ),
        f'<svg width="{_WIDTH}" height="{_HEIGHT}">',  # Clips the lines.
        line(losses, "#a9c6ea", 1),
        line(smooth, "#1f63b8", 2.5),
        "</svg>",
        f'<path d="M{x(suggestion)} 0V{_HEIGHT}" stroke="#c2410c" stroke-dasharray="5 4"/>',
        f'<text x="{x(suggestion)}" y="-6" fill="#c2410c">suggested: {suggestion:g}</text>',
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 42}">initial_learning_rate</text>',
        '<text x="-48" y="-24" text-anchor="start" font-weight="bold">'
        "Training loss by learning rate: each update, and smoothed</text>",
    ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="730" height="400" viewBox="0 0 730 400" '
        'font-family="sans-serif" font-size="13" text-anchor="middle" fill="#333">'
        f'<rect width="730" height="400" fill="#fff"/><g transform="translate({_LEFT} {_TOP})">'
        f"{''.join(parts)}</g></svg>\n"
    )
