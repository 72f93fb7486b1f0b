"""YAML whose types are those that other tools' schemas expect."""

from typing import Any

import yaml

from ude.core.errors import InputError
from ude.data.text import decode
from ude.models.source import Place

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 30
MAX_ENTRIES = 200_000
_SHORTEN = "Keep long lists of numbers in a table or an array file."


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # such as the date 2024-13-45
            problem = f"this value is no {node.tag.rpartition(':')[2]}; for text, use quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_yaml(raw: bytes, file: str) -> dict[str, Any]:
    if len(raw) > MAX_BYTES:
        raise Place(file).error(f"the file is larger than {MAX_BYTES // 2**20} MB.", _SHORTEN)
    try:
        loader = _Loader(decode(raw, file))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise Place(file).error("the file must hold keys and their values.")
        _check(root, file)
        return loader.construct_document(root)
    except RecursionError:
        raise too_deep(Place(file)) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"this is not valid YAML: {getattr(error, 'problem', 'it cannot be read')}."
        raise Place(file, mark.line + 1 if mark else 0).error(cause) from None


def too_deep(place: Place) -> InputError:
    return place.error(f"the file is nested over {MAX_DEPTH} deep.", "Check its brackets.")


def _check(root: yaml.Node, file: str) -> None:
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise too_deep(Place(file, node.start_mark.line + 1))
        if isinstance(node, yaml.ScalarNode):
            continue
        if (count := count + len(node.value)) > MAX_ENTRIES:
            cause = f"the file has over {MAX_ENTRIES:,} entries, counting those behind aliases."
            raise Place(file).error(cause, _SHORTEN)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
            continue
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                place = Place(file, key.start_mark.line + 1)
                raise place.error("this key is not a name, or is given twice.")
            seen.add(key.value)
            waiting.append((value, depth + 1))
