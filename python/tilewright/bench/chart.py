"""Draws each row's speed against its fastest peer, as an SVG bar chart."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import torch

from .devices import Device
from .runner import Result

WIDTH, MARGIN, LINE, TOP = 900, 16, 20, 68
LEFT, RIGHT = 330, 690
"""Where the bars' scale starts and ends."""
INK, FAINT, GRID, FASTER, SLOWER = "#1f2328", "#59636e", "#d1d9e0", "#0969da", "#bc4c00"
MOST_TICKS = 8


def draw(device: Device, results: Sequence[Result], path: Path) -> None:
    """Bars start at 1x, on a logarithmic scale. Rows that disagree with PyTorch, or have no peer, are left out."""
    shown = [(result, speedup) for result in results if result.agrees and (speedup := result.speedup())]
    families = [(name, list(rows)) for name, rows in itertools.groupby(shown, lambda x: x[0].row.name.split()[0])]
    powers = [math.log2(speedup) for _, speedup in shown]
    low, high = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    height = TOP + LINE * (len(shown) + len(families)) + MARGIN

    size = {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font-family: sans-serif")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, named).text = text

    def write(text: str, x: float, y: float, fill: str = INK, **style: object) -> None:
        add("text", text, x=x, y=y, fill=fill, font_size=12, **style)

    def place(power: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * (power - low) / (high - low))

    add("rect", width=WIDTH, height=height, fill="white")
    write("Tilewright's speed against the fastest peer", MARGIN, 22, font_weight="bold")
    write(f"{device.describe()}; PyTorch {torch.__version__}; logarithmic scale", MARGIN, 40, FAINT)
    for power in range(low, high + 1):
        if power % math.ceil((high - low) / MOST_TICKS) == 0:
            add("line", x1=place(power), x2=place(power), y1=TOP, y2=height - MARGIN, stroke=GRID if power else INK)
            write(f"{2**power:g}x", place(power), TOP - 6, FAINT, text_anchor="middle")

    baselines = itertools.count(TOP + 14, LINE)
    for family, rows in families:
        write(family, MARGIN, next(baselines), font_weight="bold")
        for result, speedup in rows:
            y, (start, end) = next(baselines), sorted((place(0), place(math.log2(speedup))))
            write(result.row.name.partition(" ")[2], 2 * MARGIN, y)
            add(
                "rect", x=start, y=y - 11, width=max(1, end - start), height=14, fill=FASTER if speedup >= 1 else SLOWER
            )
            write(f"{speedup:.2f}x {result.best_peer}", end + 6, y)
    ElementTree.indent(svg)
    path.write_text(ElementTree.tostring(svg, encoding="unicode") + "\n", encoding="utf-8")
