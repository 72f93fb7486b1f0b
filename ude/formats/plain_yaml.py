"""YAML whose types are those that other tools' schemas expect."""

from typing import Any

import yaml

from ude.data.text import decode
from ude.models.source import Place

_MOST_ENTRIES = 200_000


def read_yaml(raw: bytes, file: str) -> dict[str, Any]:
    try:
        loader = yaml.SafeLoader(decode(raw, file))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise Place(file).error("the file must hold keys and their values.")
        _check(root, file)
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"this is not valid YAML: {getattr(error, 'problem', 'it cannot be read')}."
        raise Place(file, mark.line + 1 if mark else 0).error(cause) from None


def _check(root: yaml.Node, file: str) -> None:
    waiting = [root]
    for _ in range(_MOST_ENTRIES):
        if not waiting:
            return
        if isinstance(node := waiting.pop(), yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                place = Place(file, key.start_mark.line + 1)
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    raise place.error("this key is not a name, or is given twice.")
                seen.add(key.value)
                waiting.append(value)
    raise Place(file).error(f"there are over {_MOST_ENTRIES:,} entries, counting aliases.")
