"""The drain rates as a bar chart. It paints its own background, so it reads the same on a light or a dark page."""

from html import escape

from tests.benchmarks.report import rate

_WIDTH, _LEFT, _LONGEST_BAR, _TOP, _BAR, _GROUP = 720, 150, 430, 58, 20, 58
_STYLE = (
    "text{font:14px system-ui,sans-serif;fill:#e1e7ec}.title{font-size:16px;font-weight:600}"
    ".name{text-anchor:end}.note{fill:#a9b6c3;font-size:12px}"
)


def drain_chart(rates):
    """`rates` has each system's rate at its best settings and at its defaults. The first system is ours."""
    height, fastest = _TOP + _GROUP * len(rates), max(max(pair) for pair in rates.values())
    title = "No-op jobs completed a second by one worker process"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect width="{_WIDTH}" height="{height}" rx="10" fill="#171d24"/>',
        f'<text class="title" x="24" y="34">{title}</text>',
    ]
    for place, (name, pair) in enumerate(rates.items()):
        top = _TOP + place * _GROUP
        colours = ("#7d8fa3", "#556476") if place else ("#5ccfa4", "#3a9c78")
        parts.append(f'<text class="name" x="{_LEFT - 14}" y="{top + _BAR + 6}">{escape(name)}</text>')
        for y, jobs, colour, label in zip((top, top + _BAR + 2), pair, colours, ("tuned", "defaults"), strict=True):
            length = max(jobs / fastest * _LONGEST_BAR, 1)
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
                f'<text x="{_LEFT + length + 8:.1f}" y="{y + 15}">{rate(jobs)} '
                f'<tspan class="note">{label}</tspan></text>'
            )
    return "\n".join([*parts, "</svg>\n"])
