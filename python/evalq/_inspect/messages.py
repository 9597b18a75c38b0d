"""Messages and tools between Inspect's form and evalq's."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    Content,
    ContentImage,
    ContentReasoning,
    ContentText,
    Logprob,
    Logprobs,
    ModelOutput,
    ModelUsage,
    StopReason,
    TopLogprob,
)
from inspect_ai.model._call_tools import parse_tool_call
from inspect_ai.tool import ToolInfo
from inspect_ai.util._json import json_schema_dump

from .trial import Json, OriginalReply

STOPS: dict[str, StopReason] = {
    "length": "max_tokens",
    "context": "model_length",
    "refusal": "content_filter",
    "paused": "unknown",
    "malformed": "unknown",
}
# evalq takes these for reasoning, whereas Inspect leaves them in the text, where a task may have asked for them.
PROMPTED_TAG = re.compile(r"\s*<(thinking|thought|reasoning)>")
_encode = json.JSONEncoder(ensure_ascii=False).encode


def check_sendable(messages: Sequence[ChatMessage]) -> None:
    for message in messages:
        for part in [] if isinstance(message.content, str) else message.content:
            is_image = part.type == "image" and message.role in ("user", "tool")
            if not is_image and part.type not in ("text", "reasoning"):
                raise NotImplementedError(f"evalq cannot send {part.type} content in a {message.role} message")


def to_evalq(message: ChatMessage, replies: Mapping[str | None, OriginalReply]) -> Json:
    """Content that evalq has no form for is left out."""
    if message.role == "system":
        return {"role": "system", "content": message.text}
    if message.role == "user":
        return {"role": "user", **_with_images(message.content)}
    if message.role == "tool":
        error = message.error and message.error.message
        shown = {"content": f"Error: {error}"} if message.error else _with_images(message.content)
        call = {"name": message.function or "", "tool_call_id": message.tool_call_id or ""}
        return {"role": "tool", "error": error, **call, **shown}
    said = _assistant_fields(message)
    reply, as_given = replies.get(message.id, ({}, None))
    # The provider's own JSON holds its signatures, and goes back to it unless the task has changed the message.
    return {**reply, "role": "assistant", **said, "raw": reply.get("raw") if said == as_given else None}


def remember(reply: Json, message: ChatMessageAssistant) -> OriginalReply:
    """`message` was made from `reply`."""
    kept = {key: value for key, value in reply.items() if key != "logprobs"}
    # Inspect makes an object of bare arguments, and the model is then shown that.
    calls = zip(reply.get("tool_calls", []), message.tool_calls or [], strict=True)
    was_mended = any(made.arguments and not given["arguments"].lstrip().startswith("{") for given, made in calls)
    return kept, None if was_mended else _assistant_fields(message)


def _assistant_fields(message: ChatMessageAssistant) -> Json:
    calls = [
        {"id": call.id, "name": call.function, "arguments": _encode(call.arguments)}
        for call in message.tool_calls or []
    ]
    parts = [] if isinstance(message.content, str) else message.content
    reasoning = "\n".join(part.reasoning for part in parts if isinstance(part, ContentReasoning)) or None
    return {"content": message.text, "tool_calls": calls, "reasoning": reasoning}


def _with_images(content: str | Sequence[Content]) -> Json:
    if isinstance(content, str):
        return {"content": content}
    text, images = "", []
    for part in content:
        if isinstance(part, ContentText):
            text += f"\n{part.text}" if text else part.text
        elif isinstance(part, ContentImage) and part.image.startswith("data:"):
            head, data = part.image.split(",", 1)
            media_type = head.removeprefix("data:").split(";")[0]
            images.append({"media_type": media_type, "data": data, "at": len(text.encode(errors="replace"))})
    return {"content": text, "images": images}


def tool_definition(tool: ToolInfo) -> Json:
    function = {"description": tool.description, "schema": json_schema_dump(tool.parameters)}
    return {"name": tool.name, "kind": {"function": function}}


def as_inspect_reads(reply: Json, stops: Sequence[str]) -> Json:
    """With its prompted tags back in the text, and cut at the first of `stops`."""
    for written in _texts(reply.get("raw")):
        if PROMPTED_TAG.match(written) and written.endswith(reply["content"]):
            reasoning = reply.get("reasoning") or ""
            reply = reply | {"content": written, "reasoning": None if reasoning in written else reasoning}
            break
    ends = [reply["content"].index(stop) for stop in stops if stop and stop in reply["content"]]
    if not ends or reply.get("stop") in ("context", "refusal"):
        return reply
    kept = {key: value for key, value in reply.items() if key not in ("raw", "stop", "tool_calls")}
    return kept | {"content": reply["content"][: min(ends)]}


def _texts(raw: object) -> Iterator[str]:
    """The texts in a provider's own JSON."""
    if isinstance(raw, list):
        for item in raw:
            yield from _texts(item)
    elif isinstance(raw, dict):
        for key, value in raw.items():
            yield from [value] if key in ("text", "content") and isinstance(value, str) else _texts(value)


def to_output(model: str, reply: Json, tools: list[ToolInfo]) -> ModelOutput:
    calls = [parse_tool_call(c["id"], c["name"], c["arguments"], tools) for c in reply.get("tool_calls", [])]
    content: str | list[Content] = reply["content"]
    if reply.get("reasoning"):
        content = [ContentReasoning(reasoning=reply["reasoning"]), ContentText(text=reply["content"])]
    logprobs = [
        Logprob(
            token=entry["token"],
            logprob=entry["logprob"],
            top_logprobs=[TopLogprob(token=token, logprob=logprob) for token, logprob in entry.get("top", [])],
        )
        for entry in reply.get("logprobs", [])
    ]
    choice = ChatCompletionChoice(
        message=ChatMessageAssistant(content=content, tool_calls=calls or None, model=model, source="generate"),
        stop_reason=STOPS.get(reply.get("stop", ""), "tool_calls" if calls else "stop"),
        logprobs=Logprobs(content=logprobs) if logprobs else None,
    )
    return ModelOutput(model=model, choices=[choice], usage=_usage(reply.get("usage", {})))


def _usage(usage: Json) -> ModelUsage:
    """Inspect's `input_tokens` leaves out the cached ones."""
    sent, received = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    read, written = usage.get("cache_read_tokens"), usage.get("cache_write_tokens")
    return ModelUsage(
        input_tokens=sent - (read or 0) - (written or 0),
        output_tokens=received,
        total_tokens=sent + received,
        input_tokens_cache_read=read,
        input_tokens_cache_write=written,
        reasoning_tokens=usage.get("reasoning_tokens"),
        total_cost=usage.get("cost"),
    )
