"""Reads YAML as plain text, lists and mappings, and remembers where each entry was written.

YAML's own guesses at types are not used: `on`, `010` and `1e-3` all stay text until the schema
says what they are.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ude.core.errors import InputError
from ude.data.text import decode, read_bytes
from ude.formats.plain_yaml import MAX_BYTES, MAX_DEPTH, MAX_ENTRIES, too_deep
from ude.models.source import Place

KeyPath = tuple[str | int, ...]
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN = {
    **dict.fromkeys((0xA0, 0x2009, 0x202F, 0x3000), " "),
    **dict.fromkeys((0x201C, 0x201D, 0x201E), '"'),
    **dict.fromkeys((0x85, 0x2028, 0x2029), "\n"),
    0x200B: None,
}
_QUOTE = 'Put the expression in quotes, as in {x: "min(a, b)"}, or on a line of its own.'


@dataclass
class Document:
    file: str
    folder: Path
    """What its relative paths start from."""
    data: Any = None
    keys: dict[KeyPath, Place] = field(default_factory=dict)
    values: dict[KeyPath, Place] = field(default_factory=dict)
    overridden: list[KeyPath] = field(default_factory=list)

    def key(self, *path: str | int) -> Place:
        """The place of a key, or of the nearest key above it that was written."""
        while path and path not in self.keys:
            path = path[:-1]
        return self.keys.get(path, Place(self.file))

    def value(self, *path: str | int) -> Place:
        return self.values.get(path) or self.key(*path)

    def key_error(self, path: KeyPath, cause: str, fix: str = "") -> InputError:
        width = len(str(path[-1])) if path in self.keys else 0
        return self.key(*path).error(cause, fix, width=width)

    def value_error(self, path: KeyPath, cause: str, fix: str = "") -> InputError:
        if path not in self.values:
            return self.key_error(path, cause, fix)
        place = self.values[path]
        written = re.match(r"[^,}\]#]*", place.text[place.column :])
        return place.error(cause, fix, width=len(written[0].rstrip()) if written else 1)

    def override(self, assignment: str) -> None:
        """Apply one `key.path=value`, whose value is YAML."""
        name, equals, text = assignment.partition("=")
        path = tuple(name.strip().split("."))
        place = Place("the command line", 0, 0, assignment)
        if not equals or not all(path):
            raise place.error("this is not an override.", "Write key.path=value, as in fit.seed=3.")
        holder, done = self.data, ()
        for part in path:
            key: str | int = part
            if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
                key = int(part)
            elif not isinstance(holder, dict):
                whole = ".".join(map(str, done))
                raise place.error(f'{whole} has no entry "{part}".', f"Set all of {whole} at once.")
            column = len(".".join(map(str, done))) + bool(done)
            done = (*done, key)
            if len(done) == len(path) or done not in self.keys:
                self.keys[done] = Place(place.file, 0, column, assignment)
            if len(done) == len(path):
                for places in (self.keys, self.values):
                    for old in [p for p in places if p[: len(done)] == done and p != done]:
                        del places[old]
                holder[key] = _Reader(self, text, prefix=f"{name}=").read(done)  # type: ignore
            elif isinstance(holder, dict) and holder.get(key) is None:
                holder[key] = {}
            holder = holder[key]  # type: ignore
        self.overridden.append(done)


def read_document(path: Path) -> Document:
    document = Document(str(path), path.parent)
    text = decode(read_bytes(path, MAX_BYTES), str(path))
    document.data = _Reader(document, text).read(())
    if not isinstance(document.data, dict):
        fix = "A config has sections such as `model:` and `data:`, each at the start of a line."
        raise Place(str(path)).error("this is not a config.", fix)
    return document


def _as_typed(text: str) -> str:
    """Without what word processors, web pages and chats put in: odd spaces, quotes and fences."""
    text = unicodedata.normalize("NFC", text).translate(_PLAIN)
    text = re.sub(r"(?<=[\s\[{,])\u2018([^\u2018\u2019\n]*)\u2019", r"'\1'", text)
    return re.sub(r"(?m)^```\w* *$", "", text)


class _Reader:
    """Builds values from the parser's events. `prefix` is the start of an override."""

    def __init__(self, document: Document, text: str, prefix: str = "") -> None:
        self.document, self.prefix = document, prefix
        self.text = _as_typed(text)
        self.lines = self.text.split("\n")
        self.anchors: dict[str, list[yaml.Event]] = {}
        self.recording: list[list[yaml.Event]] = []
        self.sources: list[Iterator[yaml.Event]] = []
        self.count = self.size = 0

    def read(self, path: KeyPath) -> Any:
        try:
            self.sources = [iter(yaml.parse(self.text, _LOADER))]
            self.next()
            if isinstance(self.next(), yaml.StreamEndEvent):
                return None
            value = self.value(self.next(), path, flow=False)
            while not isinstance(event := self.next(), yaml.StreamEndEvent):
                if getattr(event, "value", "") or isinstance(event, yaml.CollectionStartEvent):
                    cause = "a second document starts before here."
                    raise self.place(event.start_mark).error(cause, "Remove the line with ---.")
            return value
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error) from None
        except (yaml.YAMLError, UnicodeError):
            cause = "the text has a control character in it."
            raise Place(self.document.file).error(cause, "Save it as plain text.") from None

    def next(self) -> Any:
        while (event := next(self.sources[-1], None)) is None:
            self.sources.pop()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cause = f"*{event.anchor} refers to no earlier &{event.anchor}."
                raise self.place(event.start_mark).error(cause, width=1)
            self.sources.append(iter(self.anchors[event.anchor]))
            return self.next()
        self.count += 1
        if self.count > MAX_ENTRIES:
            cause = f"the config has over {MAX_ENTRIES:,} entries, counting those behind aliases."
            raise self.place(event.start_mark).error(cause, "Keep long lists in a data file.")
        self.size += len(getattr(event, "value", ""))
        if self.size > MAX_BYTES:
            cause = f"the config has over {MAX_BYTES // 2**20} MB of text, counting its aliases."
            fix = "Name a repeated expression once, under `define`."
            raise self.place(event.start_mark).error(cause, fix)
        for events in self.recording:
            events.append(event)
        return event

    def place(self, mark: Any) -> Place:
        line = min(mark.line, len(self.lines) - 1)
        if self.prefix:
            column = mark.column + len(self.prefix)
            return Place("the command line", 0, column, self.prefix + self.lines[line])
        return Place(self.document.file, line + 1, mark.column, self.lines[line])

    def value(self, event: Any, path: KeyPath, *, flow: bool) -> Any:
        place = self.place(event.start_mark)
        if len(path) > MAX_DEPTH:
            raise too_deep(place)
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|map|seq)", event.tag):
            raise place.error("YAML tags are not read.", "Remove the tag.", width=1)
        if event.anchor:
            self.recording.append([event])
        if isinstance(event, yaml.ScalarEvent):
            self.document.values[path] = place
            value = event.value
            if not event.style and flow and value.count("(") > value.count(")"):
                raise place.error("a comma splits this expression.", _QUOTE, width=len(value))
            if not event.style and value in ("", "~", "null"):
                value = None
        elif isinstance(event, yaml.SequenceStartEvent):
            self.document.values.pop(path, None)
            value = []
            while not isinstance(item := self.next(), yaml.SequenceEndEvent):
                value.append(self.value(item, (*path, len(value)), flow=bool(event.flow_style)))
        else:
            self.document.values.pop(path, None)
            value = self.mapping(path, flow=bool(event.flow_style))
        if event.anchor:
            self.anchors[event.anchor] = self.recording.pop()
        return value

    def mapping(self, path: KeyPath, *, flow: bool) -> dict:
        entries, merged, seen = {}, {}, {}
        while not isinstance(event := self.next(), yaml.MappingEndEvent):
            place = self.place(event.start_mark)
            if not isinstance(event, yaml.ScalarEvent):
                raise place.error("a key must be a name.", width=1)
            key, item = event.value, self.next()
            if key in seen:
                cause = f'"{key}" is given twice; it is also on line {seen[key].line}.'
                raise place.error(cause, "Remove or rename one.", width=len(key))
            seen[key] = place
            if key == "<<":
                value = self.value(item, (*path, key), flow=flow)
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise place.error("<< takes a mapping.", width=2)
                    merged = part | merged
                continue
            self.document.keys[*path, key] = place
            entries[key] = self.value(item, (*path, key), flow=flow)
            if flow and getattr(item, "value", None) == "" and not item.style:
                fix = f"Put a space after each colon, and write decimals as 0.5. {_QUOTE}"
                raise place.error(f'"{key}" has no value.', fix, width=len(key))
        return merged | entries

    def syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        place = self.place(error.problem_mark or error.context_mark)
        if "nesting depth" in (error.problem or ""):
            return too_deep(place)
        fix = "Indent the entries of a section equally, and put a space after each colon."
        if re.match(r" *\t", place.text):
            fix = "Indent with spaces, not tabs."
        elif "flow" in (error.context or ""):
            opened = self.place(error.context_mark)
            fix = f"Check that the bracket opened at {opened} is closed. {_QUOTE}"
        elif re.search(r": +- ", place.text):
            fix = "Remove the space after the first minus sign, or put the expression in quotes."
        elif re.search(r'"\w:\\', place.text):
            fix = "Write the path with /, or in single quotes."
        elif "quoted" in (error.context or ""):
            place, fix = self.place(error.context_mark), "Close the quotes; write paths with /."
        return place.error(f"this is not valid YAML: {error.problem}.", fix, width=1)
