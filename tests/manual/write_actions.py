"""Rewrites the manual's copy of the actions' reference."""

from pathlib import Path

from drydock.render.site.references import actions_page

PAGE = Path(__file__).parents[2] / "runbooks" / "manual" / "reference" / "actions.md"

if __name__ == "__main__":
    PAGE.write_text(actions_page(is_copy=True), "utf-8")
