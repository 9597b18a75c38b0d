"""Inspect's generation settings in the words of each API. One that Inspect would not send to an API is left out."""

import re
from typing import Any

from inspect_ai.model import GenerateConfig
from inspect_ai.tool import ToolChoice, ToolFunction
from inspect_ai.util._json import json_schema_dump, set_additional_properties_false

from .trial import Json

UNSUPPORTED = ("best_of", "prompt_logprobs", "fallback_models", "extra_headers", "modalities")
# OpenAI's models that reason unless they are told not to, and then take no sampling settings.
REASONING_MODEL = re.compile(r"o\d|gpt-([5-9]|\d\d+(?!-turbo))(?!.*-chat)")
# OpenAI's models that take no reasoning settings. Inspect asks them through Chat Completions.
PLAIN_MODEL = re.compile(r"(ft:|chat)?gpt-[34]")


def check_supported(config: GenerateConfig) -> None:
    asked = [name for name in UNSUPPORTED if getattr(config, name)]
    if asked := asked + ["num_choices"] * ((config.num_choices or 1) > 1):
        raise NotImplementedError(f"evalq cannot host the generation setting `{asked[0]}`")


def settings(api: str, model: str, config: GenerateConfig, choice: ToolChoice | None) -> Json:
    """`choice` is `None` in a request with no tools."""
    check_supported(config)
    write = {"openai-responses": _responses, "anthropic": _anthropic}.get(api, _chat)
    return _given(**write(model, config, choice)) | (config.extra_body or {})


def unsent_stops(api: str, model: str, config: GenerateConfig) -> list[str]:
    """The stop sequences that Inspect would send, and that the Responses API has no field for."""
    return (config.stop_seqs or []) if api == "openai-responses" and PLAIN_MODEL.match(model) else []


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None and value != {}}


def _openai_choice(choice: ToolChoice | None) -> str | None:
    return {"any": "required", "none": "none"}.get(str(choice))


def _openai_schema(config: GenerateConfig) -> Json:
    if not (form := config.response_schema):
        return {}
    schema = json_schema_dump(form.json_schema)
    return _given(name=form.name, schema=schema, description=form.description, strict=form.strict)


def _chat(model: str, config: GenerateConfig, choice: ToolChoice | None) -> Json:
    same = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed")
    schema = _openai_schema(config)
    return {
        **{name: getattr(config, name) for name in (*same, "logprobs", "top_logprobs")},
        "reasoning_effort": None if PLAIN_MODEL.match(model) else config.reasoning_effort,
        "stop": config.stop_seqs,
        "response_format": schema and {"type": "json_schema", "json_schema": schema},
        "parallel_tool_calls": choice and config.parallel_tool_calls,
        "tool_choice": {"type": "function", "function": {"name": choice.name}}
        if isinstance(choice, ToolFunction)
        else _openai_choice(choice),
    }


def _responses(model: str, config: GenerateConfig, choice: ToolChoice | None) -> Json:
    effort, schema = config.reasoning_effort, _openai_schema(config)
    summary = None if config.reasoning_summary == "none" else config.reasoning_summary
    sampling = {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_logprobs": config.top_logprobs,
        "include": ["message.output_text.logprobs"] if config.logprobs else None,
    }
    return {
        **({} if REASONING_MODEL.match(model) and effort != "none" else sampling),
        "max_tokens": config.max_tokens,
        "reasoning": {}
        if PLAIN_MODEL.match(model)
        else _given(effort=effort, mode=config.reasoning_mode, summary=summary),
        "text": _given(verbosity=config.verbosity, format=schema and {"type": "json_schema", **schema}),
        "parallel_tool_calls": choice and config.parallel_tool_calls,
        "tool_choice": {"type": "function", "name": choice.name}
        if isinstance(choice, ToolFunction)
        else _openai_choice(choice),
    }


def _thinking(model: str, config: GenerateConfig) -> tuple[Json, str | None, int | None]:
    """Anthropic's `thinking`, `effort` and `max_tokens`. Inspect knows which form each Claude takes."""
    if not (config.reasoning_effort or config.reasoning_tokens or config.effort):
        return {}, None, config.max_tokens
    from inspect_ai.model._providers import _claude

    capabilities = _claude.named_claude_capabilities(model)
    effort = _claude.accepted_effort(capabilities, config.effort)
    max_tokens = config.max_tokens or _claude.default_max_tokens(capabilities, config)
    match _claude.resolve_thinking(capabilities, config):
        case _claude.Adaptive(effort=adaptive):
            return {"type": "adaptive"}, adaptive, config.max_tokens
        case _claude.Budget(tokens=tokens):
            return {"type": "enabled", "budget_tokens": tokens}, effort, max_tokens
        case _claude.Off(type=off, max_effort=most):
            return {"type": off}, most if most and effort in ("xhigh", "max") else effort, config.max_tokens
    return {}, effort, config.max_tokens


def _anthropic(model: str, config: GenerateConfig, choice: ToolChoice | None) -> Json:
    thinking, effort, max_tokens = _thinking(model, config)
    form = None
    if config.response_schema:
        schema = config.response_schema.json_schema.model_copy(deep=True)
        set_additional_properties_false(schema)
        form = {"type": "json_schema", "schema": json_schema_dump(schema)}
    tool_choice = {"type": "tool", "name": choice.name} if isinstance(choice, ToolFunction) else _given(type=choice)
    # A model that thinks cannot be made to call a tool.
    if choice not in (None, "none") and thinking.get("type") in ("enabled", "adaptive"):
        tool_choice = {"type": "auto"}
    if choice not in (None, "none") and config.parallel_tool_calls is False:
        tool_choice["disable_parallel_tool_use"] = True
    return {
        "max_tokens": max_tokens,
        "stop_sequences": config.stop_seqs,
        "thinking": thinking,
        "output_config": _given(effort=effort, format=form),
        "tool_choice": None if tool_choice == {"type": "auto"} else tool_choice,
    }
