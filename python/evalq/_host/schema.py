"""A tool's description and JSON Schema from its function, and the function's arguments from the model's JSON."""

import collections.abc
import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from .trial import ToolError, Trial

Schema = dict[str, Any]
Convert = Callable[[Any], Any]

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_LISTS = {list: list, set: set, frozenset: frozenset, tuple: tuple, collections.abc.Sequence: list}
_JSON_TYPES = {**_SCALARS, list: "array", dict: "object"}
# Where the description ends, in the Google, NumPy and Sphinx styles.
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters):$|Parameters\n-+$|:param )", re.MULTILINE)


class BadSignature(Exception):
    pass


def _same(value: Any) -> Any:
    return value


def _json_types(value: Any) -> list[str]:
    """The closest comes first. JSON Schema takes 7.0 for an integer."""
    if type(value) is float:
        return ["number", "integer"] if value.is_integer() else ["number"]
    return ["integer", "number"] if type(value) is int else [_JSON_TYPES[type(value)]]


class Signature:
    """A tool's parameters. With `has_schema` the eval gives the schema, and the arguments are passed as they are."""

    def __init__(self, function: Callable[..., Any], has_schema: bool) -> None:
        self.signature = inspect.signature(function)
        parameters = list(self.signature.parameters.values())
        self.takes_trial = bool(parameters) and _is_trial(parameters[0], has_schema)
        self.description, notes = _read_docstring(inspect.getdoc(getattr(function, "func", function)) or "")
        self.converters: dict[str, Convert] = {}
        self.definitions: Schema = {}
        self.enclosing: list[type] = []
        properties, required = {}, []
        for parameter in parameters[self.takes_trial :]:
            name = parameter.name
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise BadSignature(f"the model passes arguments by name, which `{parameter}` does not allow")
            if has_schema or parameter.kind is parameter.VAR_KEYWORD:
                continue
            if parameter.annotation is parameter.empty:
                raise BadSignature(f"`{name}` needs a type, such as `{name}: str`, from which its schema is made")
            try:
                properties[name], self.converters[name] = self.of(_resolved(parameter.annotation, function))
            except (BadSignature, NameError) as error:
                raise BadSignature(f"the type of `{name}`: {error}") from None
            if name in notes:
                properties[name].setdefault("description", notes[name])
            if parameter.default is parameter.empty:
                required.append(name)
            elif (
                type(parameter.default) in (str, bool, int)
                or isinstance(parameter.default, float)
                and abs(parameter.default) < 1e308
            ):
                properties[name]["default"] = parameter.default
        self.schema = {"type": "object", "properties": properties, "required": required}
        if self.definitions:
            self.schema["$defs"] = self.definitions

    def bind(self, trial: Trial, arguments: dict[str, Any]) -> inspect.BoundArguments:
        """The arguments fit the schema. What they may still get wrong is the model's mistake too."""
        try:
            converted = {name: self.converters.get(name, _same)(value) for name, value in arguments.items()}
            return self.signature.bind(*[trial][: self.takes_trial], **converted)
        except (TypeError, ValueError, OverflowError) as error:
            raise ToolError(f"the arguments do not fit: {error}") from None

    def of(self, hint: Any) -> tuple[Schema, Convert]:
        """The converter refuses a value of another JSON type, so that a union tries its next member."""
        schema, convert = self.of_unchecked(hint)

        def checked(value: Any) -> Any:
            if "type" in schema and schema["type"] not in _json_types(value):
                raise TypeError(f"{value!r} is not of type {schema['type']}")
            return convert(value)

        return schema, checked

    def of_unchecked(self, hint: Any) -> tuple[Schema, Convert]:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object:
            return {}, _same
        if origin is typing.Annotated:
            schema, convert = self.of(arguments[0])
            note = " ".join(extra for extra in arguments[1:] if isinstance(extra, str))
            return schema | ({"description": note} if note else {}), convert
        if origin in _SCALARS:
            return {"type": _SCALARS[origin]}, origin if origin in (int, float) else _same
        if origin is typing.Literal:
            return _choice(arguments), _same
        if isinstance(hint, enum.EnumMeta):
            return _choice([member.value for member in typing.cast(Any, hint)]), hint
        if origin in (typing.Union, types.UnionType):
            return self.union([self.of(member) for member in arguments])
        if origin is tuple and arguments and arguments[-1] is not ...:
            schemas, converters = zip(*map(self.of, arguments))
            schema = {
                "type": "array",
                "prefixItems": schemas,
                "items": {},
                "minItems": len(schemas),
                "maxItems": len(schemas),
            }
            return schema, lambda items: tuple(convert(item) for convert, item in zip(converters, items, strict=True))
        if origin in _LISTS:
            schema, convert = self.of(arguments[0] if arguments else Any)
            return {"type": "array", "items": schema}, lambda items: _LISTS[origin](map(convert, items))
        if origin in (dict, collections.abc.Mapping) and arguments[:1] in ((), (str,)):
            schema, convert = self.of(arguments[1] if arguments else Any)
            values = {"additionalProperties": schema} if schema else {}
            return {"type": "object", **values}, lambda fields: {key: convert(item) for key, item in fields.items()}
        if hasattr(hint, "model_json_schema"):
            schema = hint.model_json_schema()
            self.definitions |= schema.pop("$defs", {})
            return schema, hint.model_validate
        if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__")):
            return self.record(hint)
        raise BadSignature(
            f"`{getattr(hint, '__name__', hint)}` has no JSON Schema; use JSON's types, or give a `schema`"
        )

    def union(self, members: list[tuple[Schema, Convert]]) -> tuple[Schema, Convert]:
        def convert(value: Any) -> Any:
            failure: Exception | None = None
            for kind in _json_types(value):
                for converter in (converter for schema, converter in members if schema.get("type", kind) == kind):
                    try:
                        return converter(value)
                    except (TypeError, ValueError) as error:
                        failure = error
            raise ValueError(failure)

        return {"anyOf": [schema for schema, _ in members]}, convert

    def record(self, kind: Any) -> tuple[Schema, Convert]:
        """A dataclass or a TypedDict."""
        if kind in self.enclosing:
            raise BadSignature(f"`{kind.__name__}` holds itself; give a `schema`")
        hints = typing.get_type_hints(kind)
        if dataclasses.is_dataclass(kind):
            parameters = inspect.signature(typing.cast(Any, kind)).parameters
            hints = {name: hints[name] for name in parameters}
            required = [name for name in hints if parameters[name].default is inspect.Parameter.empty]
        else:
            required = [name for name in hints if name in kind.__required_keys__]
        self.enclosing.append(kind)
        fields = {name: self.of(hint) for name, hint in hints.items()}
        self.enclosing.pop()
        schema = {
            "type": "object",
            "properties": {name: field[0] for name, field in fields.items()},
            "required": required,
        }
        make: Any = kind
        return schema, lambda given: make(
            **{name: fields[name][1](it) if name in fields else it for name, it in given.items()}
        )


def _is_trial(parameter: inspect.Parameter, has_schema: bool) -> bool:
    hint = parameter.annotation
    is_annotated_so = hint is Trial or isinstance(hint, str) and re.search(r"\b(Plain)?Trial\b", hint) is not None
    is_bare = hint is parameter.empty and not has_schema
    is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_positional and (parameter.name == "trial" or is_annotated_so or is_bare)


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """One annotation at a time, since the others may name what only a type checker imports."""
    names = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


def _choice(values: collections.abc.Sequence[Any]) -> Schema:
    kinds = {_SCALARS.get(type(value)) for value in values}
    if None in kinds:
        raise BadSignature("its values must be text, numbers or booleans")
    return ({"type": kinds.pop()} if len(kinds) == 1 else {}) | {"enum": list(values)}


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text before the list of parameters, and what that list says of each."""
    section = _SECTION.search(text)
    if not section:
        return text, {}
    rest = text[section.start() :]
    if rest.startswith(":param"):
        entry = r"^():param (?:[^:\n]* )?(\w+):(.*(?:\n[ \t]+.*)*)"
    elif rest.startswith("Parameters\n"):
        entry = r"^()(\w+)(?: ?:.*)?((?:\n[ \t]+.*)+)"
    else:
        entry = r"^([ \t]+)(\w+)(?: ?\(.*?\))?:(.*(?:\n\1[ \t]+.*)*)"
    notes = {name: " ".join(note.split()) for _, name, note in reversed(re.findall(entry, rest, re.MULTILINE))}
    return text[: section.start()].strip(), notes
