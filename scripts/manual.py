"""MkDocs' hooks. The site is laid out as the repository is, so that one link serves both."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]
BESIDE = ("README.md", "CHANGELOG.md", "configs/**/*.*", "examples/*.py")


def on_files(files: Files, config: Any) -> Files:
    found = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    for path in (path for pattern in (*BESIDE, "docs/**/*.*") for path in ROOT.glob(pattern)):
        found.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, False))
    for path in ROOT.glob("notebooks/*.ipynb"):
        text, made = MarkdownExporter().from_filename(str(path), {"unique_key": path.stem})
        for name, content in {f"{path.stem}.md": text, **made["outputs"]}.items():
            found.append(File.generated(config, f"notebooks/{name}", content=content))
    return Files(found)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace(".ipynb)", ".md)")


class JoinedNames(griffe.Extension):
    """Keeps `min, max: Bounds` as one entry. After a plain space, griffe would read a type."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            names = re.compile(r"^    \w+(, \w+)+:", re.M)
            obj.docstring.value = names.sub(
                lambda found: found[0].replace(", ", ",\N{NO-BREAK SPACE}"), obj.docstring.value
            )
