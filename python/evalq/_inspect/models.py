"""Puts evalq in place of every one of Inspect's model providers."""

from collections.abc import Mapping
from typing import Any

from inspect_ai._util.registry import _registry, registry_info, registry_unqualified_name
from inspect_ai.model import ChatMessage, GenerateConfig, Model, ModelAPI, ModelOutput, model_roles, modelapi
from inspect_ai.model._model import _models, active_model
from inspect_ai.tool import ToolChoice, ToolInfo

from . import messages
from .settings import settings, unsent_stops
from .trial import current

# These call nothing.
INSPECTS_OWN = ("mockllm", "none")
# Inspect's prefix for a compatible server, which it follows with the name of the provider.
COMPATIBLE = "openai-api/"
# The worker paces and repeats the calls, and an attempt that is timed here would count its waits.
LEFT_TO_THE_WORKER = {
    "max_connections": 1 << 20,
    "adaptive_connections": False,
    "attempt_timeout": None,
    "stream_idle_timeout": None,
    "batch": None,
    "cache": None,
}

apis: dict[str, str] = {}
"""The API of each provider that evalq knows."""
providers: set[str] = set()
"""Those that Inspect knows."""
named: dict[str, None] = {}
"""The models that have been asked for so far, by evalq's names."""


def evalq_name(model: str) -> str:
    return model.removeprefix(COMPATIBLE)


def inspect_name(model: str) -> str:
    """As Inspect would name the model, since a task may put that in its prompt."""
    provider = model.split("/")[0]
    return COMPATIBLE + model if provider in apis and provider not in providers else model


def forget() -> None:
    """So that the next task's models are all named anew."""
    named.clear()
    _models.clear()


class HostedAPI(ModelAPI):  # type: ignore[misc, unused-ignore]
    provider: str

    def __init__(self, model_name: str, base_url: str | None = None, api_key: str | None = None, **_: Any) -> None:
        super().__init__(model_name)
        self.name = evalq_name(f"{self.provider}/{model_name}")
        if base_url:
            raise NotImplementedError(f"evalq cannot host a `base_url` for {self.name}; set it in evalq.toml")
        named[self.name] = None

    def canonical_name(self) -> str:
        return self.name.split("/", 1)[-1]

    def tool_result_images(self) -> bool:
        return True

    def _role(self) -> str:
        for role, given in model_roles().items():
            if any(model.api is self for model in (given if isinstance(given, list) else [given])):
                return "user" if role == "user" else "judge"
        return "agent" if self.name == evalq_name(str(active_model())) else "judge"

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        trial = current()
        messages.check_sendable(input)
        provider, model = self.name.split("/", 1)
        api = apis.get(provider, "")
        request = {
            "role": self._role() if trial.phase == "solve" else "judge",
            "model": self.name,
            "messages": [messages.to_evalq(message, trial.replies) for message in input],
            "tools": [messages.tool_definition(tool) for tool in tools],
            "generate": settings(api, model, config, tool_choice if tools else None),
        }
        answer = await trial.request("model", request)
        # Inspect gives these two to the solver as replies, so that an agent can shorten its history and go on.
        if answer.get("ended_by") in ("context", "refusal"):
            answer = {"reply": {"content": answer["message"], "stop": answer["ended_by"]}}
        elif "ended_by" in answer:
            await trial.end(answer)
        reply = messages.as_inspect_reads(answer["reply"], unsent_stops(api, model, config))
        output = messages.to_output(model, reply, tools)
        trial.replies[output.message.id] = messages.remember(reply, output.message)
        return output


def install(known: Mapping[str, str]) -> None:
    apis.update(known)
    for key, entry in list(_registry.items()):
        if registry_info(entry).type == "modelapi" and registry_unqualified_name(entry) not in INSPECTS_OWN:
            providers.add(registry_unqualified_name(entry))
            del _registry[key]
    for provider in providers | known.keys():
        modelapi(provider)(type("HostedAPI", (HostedAPI,), {"provider": provider, "__module__": __name__}))

    resolve = Model._resolve_config

    def resolve_config(self: Model, config: GenerateConfig | None) -> GenerateConfig:
        return resolve(self, config).model_copy(update=LEFT_TO_THE_WORKER)

    Model._resolve_config = resolve_config  # type: ignore[method-assign, unused-ignore]
