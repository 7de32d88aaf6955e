"""The slowdown of each class as an SVG bar chart."""

from html import escape

from .results import CLASSES, Results, geometric_mean

COLOURS = {
    "record": "#0b5cad",
    "replay": "#56a0e0",
    "rr": "#b58a3c",
    "qemu": "#8c8c8c",
    "valgrind": "#bdbdbd",
}
WIDTH, LEFT, LONGEST_BAR, BAR_PITCH, GAP = 720, 170, 430, 18, 12


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def svg(results: Results) -> str:
    # Start-up ratios are in the tens and hundreds, and would flatten every other bar.
    groups = {
        group: {t: mean for t in COLOURS if (mean := geometric_mean(results.select(group, t)))}
        for group in CLASSES
        if group != "startup"
    }
    largest = max((mean.value for bars in groups.values() for mean in bars.values()), default=1)
    scale = LONGEST_BAR / max(largest, 1)
    bold = 'font-weight="bold"'
    shapes = [
        text(12, 22, "Times native, geometric mean (less is better; > is a lower bound)", bold)
    ]
    y = 52
    for group, bars in groups.items():
        if not bars:
            continue
        shapes.append(text(12, y + 12, group, bold))
        for tool, mean in bars.items():
            length, colour = mean.value * scale, COLOURS[tool]
            shapes += [
                text(LEFT - 8, y + 12, tool, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>',
                text(LEFT + max(length, scale) + 6, y + 12, str(mean)),
            ]
            y += BAR_PITCH
        y += GAP
    native = LEFT + scale
    shapes += [
        f'<path d="M{native:.1f} 48V{y - GAP}" stroke="black" stroke-dasharray="3"/>',
        text(native, 44, "native", 'text-anchor="middle"'),
    ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}"'
        f' viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *shapes, "</svg>\n"])
