"""Rewrite the list of primitives in docs/fused.md from the fused engine's own tables."""

import re
import textwrap
from pathlib import Path

from ude.kernel.array_rules import ARRAY_RULES
from ude.kernel.lower import PRIMITIVES
from ude.kernel.scalar_rules import SCALAR_RULES

PAGE = Path(__file__).parents[1] / "docs" / "fused.md"


def updated() -> str:
    kinds = {"Elementwise": set(SCALAR_RULES), "Arrays": set(ARRAY_RULES)}
    kinds["Structure"] = set(PRIMITIVES) - set(SCALAR_RULES) - set(ARRAY_RULES)
    lines = (
        f"- {kind}: {', '.join(f'`{x}`' for x in sorted(names))}" for kind, names in kinds.items()
    )
    text = "\n".join(
        textwrap.fill(x, 100, subsequent_indent="  ", break_on_hyphens=False) for x in lines
    )
    return re.sub(r"(?s)- Elementwise:.*?(?=\n\n)", text, PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(updated(), encoding="utf-8")
