"""A section's result, as Markdown for the terminal and for the manual."""

import re
from dataclasses import dataclass, field


@dataclass
class Table:
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    goals: dict[str, bool] = field(default_factory=dict)
    """Whether each is met. They are for the terminal and the exit code: the manual gets only the figures."""
    chart: str | None = field(default=None, repr=False)

    def __str__(self):
        head, *body = (f"| {' | '.join(row)} |" for row in (self.headings, *self.rows))
        return "\n".join([head, "|---" * len(self.headings) + "|", *body])


def rate(jobs_a_second):
    return f"{float(f'{jobs_a_second:.3g}'):,.0f}"


def ms(seconds):
    return f"{seconds * 1000:,.{1 if seconds < 0.02 else 0}f} ms"


def put_block(page, name, text):
    """Replaces what stands between the page's two comments for `name`."""
    block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    changed, found = block.subn(lambda _: f"\n{text}\n\n", page.read_text())
    if found != 1:
        raise LookupError(f"{page} needs one pair of <!-- {name} --> and <!-- /{name} --> lines.")
    page.write_text(changed)
