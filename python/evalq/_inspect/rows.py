"""An Inspect sample as the row that evalq stores. A trial runs that row, whatever its own host's dataset holds."""

import hashlib
import json
import os
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from inspect_ai.dataset import Dataset, Sample
from pydantic_core import to_jsonable_python

from .trial import Json


def to_row(sample: Sample, services: list[str]) -> Json:
    fields = sample.model_dump(mode="json", exclude_none=True, exclude={"metadata"})
    row: Json = {"sample": fields, "metadata": plain(sample.metadata or {}), "services": services}
    if key := _objects_key(sample):
        row["objects"] = key
    # Inspect takes a path that does not exist for the file's content.
    sources = [*(sample.files or {}).values(), sample.setup]
    if paths := [source for source in sources if source and os.path.exists(source)]:
        row["paths"] = paths
    return row


def from_row(row: Json, find_objects: Callable[[], dict[str, Json]]) -> Sample:
    for path in row.get("paths", []):
        if not os.path.exists(path):
            raise FileNotFoundError(f"this worker lacks the sample's file {path}")
    metadata = find_objects().get(row["objects"]) if "objects" in row else row["metadata"]
    if metadata is None:
        raise NotImplementedError("the sample's metadata is not JSON, and the task did not make it again on this host")
    return Sample(**{**Sample.model_validate(row["sample"]).__dict__, "metadata": deepcopy(metadata) or None})


def objects_in(dataset: Dataset) -> dict[str, Json]:
    """The metadata that JSON cannot hold, by the key that its row has."""
    return {key: sample.metadata or {} for sample in dataset if (key := _objects_key(sample))}


def _objects_key(sample: Sample) -> str | None:
    if _is_json(sample.metadata):
        return None
    texts = sample.input if isinstance(sample.input, str) else [message.text for message in sample.input]
    return hashlib.sha256(json.dumps([texts, sample.target, plain(sample.metadata)]).encode()).hexdigest()


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) in (int, float):
        return bool(abs(value) < 2**63)
    return value is None or type(value) in (str, bool)


def plain(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="null", bytes_mode="base64", fallback=lambda it: type(it).__name__)
