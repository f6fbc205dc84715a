"""YAML as people write it. What YAML 1.1 would misread is read as meant, or refused."""

import re
from pathlib import Path
from typing import Any

import yaml

MAX_CONFIG_BYTES = 2**20

_INT, _FLOAT, _NULL, _DATE = (
    f"tag:yaml.org,2002:{t}" for t in ("int", "float", "null", "timestamp")
)


class MaybeThousands(float):
    """Written like `20.000`, which as a count is twenty thousand in much of the world."""


class _Loader(yaml.SafeLoader):
    """Numbers are those of YAML 1.2, so `1e-3` is one, `0100` is 100 and `1:30` is text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _DATE)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise _fault(key, f"the key {key.value!r} is given twice")
            if not key.style and not key.value.isprintable():
                raise _fault(key, f"the key {key.value!r} holds an invisible character")
            if node.flow_style and value.tag == _NULL and not value.value:
                raise _fault(key, f"{key.value!r} has no value; write `key: value`, with the space")
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        return int(text, 0 if re.search("[xob]", text) else 10)

    def construct_yaml_float(self, node: yaml.ScalarNode) -> float:
        number = super().construct_yaml_float(node)
        return MaybeThousands(number) if re.fullmatch(r"[1-9]\d{0,2}\.000", node.value) else number


_Loader.add_constructor(_INT, _Loader.construct_yaml_int)
_Loader.add_constructor(_FLOAT, _Loader.construct_yaml_float)
_Loader.add_implicit_resolver(
    _INT, re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F]+|0o[0-7]+|0b[01]+)$", re.A), "-+0123456789"
)
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(
        r"([-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$",
        re.A,
    ),
    "-+.0123456789",
)


def _fault(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> Any:
    try:
        if (size := path.stat().st_size) <= MAX_CONFIG_BYTES:
            # Given bytes, PyYAML reads the byte-order mark itself.
            with path.open("rb") as file:
                return yaml.load(file, _Loader)
    except OSError as error:
        raise ValueError(f"cannot read the config {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        pasted = "\N{NO-BREAK SPACE}".encode() in path.read_bytes()
        hint = "\nIt holds no-break spaces, which YAML does not take for spaces." if pasted else ""
        raise ValueError(f"{path} is not valid YAML in UTF-8: {error}{hint}") from None
    raise ValueError(f"{path} has {size:,} bytes; a config may have {MAX_CONFIG_BYTES:,}")
