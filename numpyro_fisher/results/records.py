"""Trained networks as JSON and arrays, so that opening one runs no code from its file."""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def to_dataset(settings: Mapping[str, Any], arrays: Arrays, attrs: Mapping[str, Any]) -> Any:
    import xarray

    text = json.dumps({**settings, "checksum": _checksum(arrays)})
    variables = {n: ([f"{n}_{i}" for i in range(x.ndim)], x) for n, x in arrays.items()}
    return xarray.Dataset(variables, attrs={**attrs, "settings": text})


def from_dataset(dataset: Any) -> tuple[dict[str, Any], Arrays]:
    settings, arrays = (
        json.loads(dataset.attrs["settings"]),
        {n: x.values for n, x in dataset.items()},
    )
    if _checksum(arrays) != settings.pop("checksum"):
        raise ValueError(
            f"This saved {dataset.attrs['method']} is damaged: its weights fail their checksum."
        )
    return settings, arrays


def flattened(tree: Any) -> tuple[dict[str, Any], Arrays]:
    """Nested named tuples, dataclasses, lists and dictionaries, as an outline and its arrays."""
    arrays: Arrays = {}

    def outline(node: Any) -> Any:
        if isinstance(node, np.ndarray):
            if not node.size:
                return {"empty": node.shape}
            arrays[name := f"array{len(arrays)}"] = node
            return {"array": name}
        if dataclasses.is_dataclass(node) or hasattr(node, "_fields"):
            names = getattr(node, "_fields", None) or [x.name for x in dataclasses.fields(node)]
            return {type(node).__name__: {name: outline(getattr(node, name)) for name in names}}
        if isinstance(node, dict):
            return {"dict": {name: outline(x) for name, x in node.items()}}
        if isinstance(node, list | tuple):
            return {type(node).__name__: [outline(x) for x in node]}
        return node.item() if isinstance(node, np.generic) else node

    return {"outline": outline(tree)}, arrays


def rebuilt(settings: Mapping[str, Any], arrays: Arrays, kinds: Iterable[type]) -> Any:
    """The inverse of ``flattened``. It builds these kinds of record, and no others."""
    known = {kind.__name__: kind for kind in (dict, list, tuple, *kinds)}

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("array", "empty"):
            return arrays[content] if kind == "array" else np.zeros(content, np.float32)
        if isinstance(content, list):
            return known[kind](map(build, content))
        return known[kind](**{name: build(x) for name, x in content.items()})

    return build(settings["outline"])


def _checksum(arrays: Arrays) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
