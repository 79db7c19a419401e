"""The grammar that a request's `response_format` and `tool_choice` ask for."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from moegraph.engines.transformers.serve.api.fields import Chat, Function, ResponseFormat

_MOST_BYTES = 64 << 10
# A model that has lost its way would go on with white space for ever.
_MOST_WHITESPACE = 24
# xgrammar passes over these keywords; and beside each of the next, over those listed with it.
_NOT_ENFORCED = {"contains", "dependentRequired", "dependentSchemas", "if", "not", "uniqueItems"}
_NOT_ENFORCED |= {"multipleOf"}
_LENGTHS = {"minLength", "maxLength"}
_BOUNDS = _LENGTHS | {"properties", "required", "items", "pattern", "minimum", "maximum"}
_HIDES = {"pattern": _LENGTHS, "format": _LENGTHS | {"pattern"}}
_HIDES |= dict.fromkeys(("anyOf", "oneOf", "allOf", "$ref"), _BOUNDS)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")

_Format = dict[str, Any]  # of xgrammar's structural tags


class Grammar(NamedTuple):
    asked_by: str  # the request's field
    structural_tag: str  # xgrammar's JSON


class Tools(NamedTuple):
    """Those that an answer may call."""

    functions: list[Function]
    is_required: bool
    is_single: bool

    @classmethod
    def of(cls, chat: Chat) -> "Tools":
        offered = {tool.function.name: tool.function for tool in chat.tools}
        choice, is_single = chat.tool_choice, not chat.parallel_tool_calls
        if isinstance(choice, str):
            names, is_required = [] if choice == "none" else list(offered), choice == "required"
        elif choice.type == "function" and choice.function:
            names, is_required, is_single = [choice.function.name], True, True
        elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            names = [tool.function.name for tool in allowed.tools]
            is_required = allowed.mode == "required"
        else:
            raise ValueError(f"tool_choice: {choice.type} is missing")
        if not offered.keys() >= set(names) or (is_required and not names):
            raise ValueError("tool_choice: it needs a function that is not among the tools")
        return cls([offered[name] for name in dict.fromkeys(names)], is_required, is_single)


def grammar_of(
    form: ResponseFormat, tools: Tools | None = None, field: str = "response_format"
) -> Grammar | None:
    if tools and tools.is_required:
        return _grammar("tool_choice", _calls(tools))
    if form.type == "text":
        if tools and any(function.strict for function in tools.functions):
            raise ValueError("tools: strict is enforced only if tool_choice requires a call")
        return None
    if form.type == "json_object":
        content = _json(field, {"type": "object"}, is_strict=False)
    elif form.json_schema:
        content = _json(field, form.json_schema.body, form.json_schema.strict)
    else:
        raise ValueError(f"{field}: its schema is missing")
    if tools and tools.functions:
        content = {"type": "or", "elements": [content, _calls(tools)]}
    return _grammar(field, content)


def _calls(tools: Tools) -> _Format:
    """A JSON list of names with their arguments. Each schema keeps its own `$ref`s."""
    calls = [
        {
            "type": "tag",
            "begin": f'{{"name": {json.dumps(function.name)}, "arguments": ',
            "content": _json("tools", function.parameters, function.strict),
            "end": "}",
        }
        for function in tools.functions
    ]
    listed = {"type": "tags_with_separator", "tags": calls, "separator": ", "}
    listed |= {"at_least_one": True, "stop_after_first": tools.is_single}  # type: ignore[dict-item]
    opening, closing = ({"type": "const_string", "value": bracket} for bracket in "[]")
    return {"type": "sequence", "elements": [opening, listed, closing]}


def _json(field: str, schema: dict[str, Any], is_strict: bool) -> _Format:
    _check_size(field, json.dumps(schema, ensure_ascii=False))
    if is_strict and (missed := next(filter(None, map(_gap, _subschemas(schema))), None)):
        raise ValueError(f"{field}: {missed} cannot be enforced in a strict schema")
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MOST_WHITESPACE}


def _gap(schema: dict[str, Any]) -> str | None:
    """What an answer could violate, though it follows the grammar."""
    if missed := _NOT_ENFORCED & schema.keys():
        return min(missed)
    for keyword in _HIDES.keys() & schema.keys():
        if hidden := _HIDES[keyword] & schema.keys():
            return f"{min(hidden)} beside {keyword}"
    if isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
        return "allOf"
    if "oneOf" in schema and "discriminator" not in schema:
        return "oneOf"
    required, properties = schema.get("required"), schema.get("properties")
    known = list(properties) if isinstance(properties, dict) else []
    is_unknown = isinstance(required, list) and any(name not in known for name in required)
    return "required without the property" if is_unknown else None


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword not in _DATA:
                yield from _subschemas(value)


def _grammar(field: str, form: _Format) -> Grammar:
    text = json.dumps({"type": "structural_tag", "format": form}, ensure_ascii=False)
    _check_size(field, text)
    return Grammar(field, text)


def _check_size(field: str, text: str) -> None:
    if (size := len(text.encode())) > _MOST_BYTES:
        raise ValueError(f"{field}: the schemas take {size} bytes; accepted are {_MOST_BYTES}")
