"""The requests that the API takes, and OpenAI's shape for the ones that it does not."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

# Clients send these at the values that ask for nothing. Any other value is refused.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "presence_penalty": (0, 0.0),
    "frequency_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "top_k": (0, -1),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "store": (False,),
}

Count = Annotated[int, Field(ge=1)]
StopText = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class Options(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=256)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    truncate_prompt_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    # These label a request, or tune what this server does not have. None changes the answer, so they are ignored.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    parallel_tool_calls: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise ApiError(400, "invalid_json", "The body must be a JSON object.")
        try:
            return cls.model_validate({name: v for name, v in document.items() if not _asks_nothing(name, v)})
        except ValidationError as error:
            raise _explain(error) from None


class CompletionRequest(Options):
    prompt: str | list[int] | list[str] | list[list[int]]

    def one_prompt(self) -> Any:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return self.prompt
        if len(self.prompt) > 1:
            raise ApiError(400, "unsupported_value", "Send one prompt a request.", "prompt")
        return self.prompt[0]


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # Clients that pass an answer back as it came include these.
    refusal: None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **({"name": self.name} if self.name else {})}


class ChatRequest(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    def one_prompt(self) -> Any:
        return [message.for_template() for message in self.messages]


def _asks_nothing(name: str, value: Any) -> bool:
    # The types must match too: `logprobs: 0` asks for something, and `logprobs: false` does not.
    return value is None or any(value == other and type(value) is type(other) for other in _NEUTRAL.get(name, ()))


def _explain(error: ValidationError) -> ApiError:
    # Of a union's complaints, the one that got furthest is about the form that was meant.
    problems = error.errors(include_input=False)
    problem = max((p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]), key=lambda p: len(p["loc"]))
    param = ".".join(str(part)[:80] for part in problem["loc"] if not _names_a_type(part)) or None
    if problem["type"] == "extra_forbidden":
        unless = f", except as null or {json.dumps(_NEUTRAL[param][0])}" if param in _NEUTRAL else ""
        return ApiError(400, "unsupported_parameter", f"This server does not support {param}{unless}.", param)
    return ApiError(400, "invalid_value", f"{param or 'The request'}: {problem['msg']}.", param)


def _names_a_type(part: int | str) -> bool:
    return isinstance(part, str) and (part in ("str", "constrained-str") or part.startswith("list["))
