"""Draws the README's chart, docs/speed.svg, from benchmarks/results.json: python -m benchmarks.chart

To measure again first: RESULTS=benchmarks/results.json python -m benchmarks.cpu one prompt streams many footprint
"""

import json
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
CHART = RESULTS.parents[1] / "docs/speed.svg"
BASELINE = "llama-cpp-python"
COLOURS = {"llamabind": "#0969da", "llama-server": "#8c959f", BASELINE: "#d0d7de"}
LABELS = {
    "One stream, 32 tokens": "One stream",
    "A prompt of 512 tokens": "A 512-token prompt",
    "32 streams, 12 tokens each": "32 requests at once",
    "Process start to first token": "Start to first token",
}
WIDTH, LEFT, TOP, LONGEST, BAR, GROUP = 600, 145, 54, 400, 13, 50


def text(x: float, y: float, words: str, size: int = 13) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def draw(times: dict[str, dict[str, float]]) -> str:
    """`times` has each contender's time for each workload, as a multiple of ours."""
    speeds = {
        label: {name: times[title][BASELINE] / times[title][name] for name in COLOURS}
        for title, label in LABELS.items()
    }
    unit = LONGEST / max(max(row.values()) for row in speeds.values())
    height = TOP + GROUP * len(speeds)
    parts = [box(0, 0, WIDTH, height, "#fff")]  # so that it is readable on a dark page too
    parts.append(text(10, 20, f"Speed as a multiple of {BASELINE}'s (longer is faster)", 14))
    for i, (name, colour) in enumerate(COLOURS.items()):
        parts += [box(LEFT + 120 * i, 31, 11, 11, colour), text(LEFT + 120 * i + 16, 41, name)]
    for row, (label, by_name) in enumerate(speeds.items()):
        parts.append(text(10, TOP + GROUP * row + 24, label))
        for i, (name, speed) in enumerate(by_name.items()):
            y = TOP + GROUP * row + BAR * i
            parts.append(box(LEFT, y, unit * speed, BAR - 1, COLOURS[name]))
            parts.append(text(LEFT + unit * speed + 5, y + 10, f"{speed:.1f}x", 11))
    size = f'width="{WIDTH}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(RESULTS.read_text())))
