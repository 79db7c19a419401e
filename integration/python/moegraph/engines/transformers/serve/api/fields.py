"""The fields of a request, with their types and limits. Any other is refused."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

T = TypeVar("T")
MOST_ANSWERS = 128  # of one request: n for each prompt
_FLOAT32 = 3.4e38


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    assert info.context
    size = info.context["vocab_size"]
    if not 0 <= token < size:
        raise ValueError(f"{token} is no token; the vocabulary has {size}")
    return token


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _parsed(text: Any) -> Any:
    if not isinstance(text, str):
        raise ValueError("expected JSON in a string")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


TokenId = Annotated[int, AfterValidator(_in_vocabulary)]
Number = Annotated[float, Field(ge=-_FLOAT32, le=_FLOAT32)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Growth = Annotated[float, Field(gt=0, le=2)]
Length = Annotated[int, Field(ge=1)]
Ends = Annotated[list[Literal[-1] | TokenId], Field(max_length=16), BeforeValidator(_listed)]
Word = Annotated[list[TokenId], Field(min_length=1, max_length=32)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=16), BeforeValidator(_listed)]
Name = Annotated[str, Field(min_length=1, max_length=64)]
_FEW = Field(max_length=1024)
# A long list of wrong entries would take seconds to complain of.
ListOf = Annotated[list[T], Field(fail_fast=True)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def read(cls, body: dict[str, Any], vocab_size: int = 0, within: str = "") -> Self:
        """Raises ValueError, with the name of the first field that is wrong."""
        try:
            return cls.model_validate(body, context={"vocab_size": vocab_size})
        except ValidationError as errors:
            found = errors.errors(include_url=False, include_input=False)
            # Of a union's complaints, that about a value says more than those about its type.
            error = next((each for each in found if each["type"] == "value_error"), found[0])
            is_unknown = error["type"] == "extra_forbidden"
            reason = "it is not supported" if is_unknown else error["msg"]
            place = ".".join(str(part)[:64] for part in (within, *error["loc"]) if part != "")
            raise ValueError(f"{place}: {reason.removeprefix('Value error, ')}") from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v is not None} if is_object else given


class Sampling(Fields):
    """What may stand at a request's top level and in its `generation_config`."""

    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[Number, Field(ge=1e-37)] | None = None
    presence_penalty: Number | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class Generation(Sampling):
    """The settings of transformers' `GenerationConfig` that a client may make."""

    do_sample: bool | None = None
    max_new_tokens: Length | None = None
    stop_strings: Stops | None = None
    eos_token_id: Ends | None = None
    min_length: Count | None = None
    min_new_tokens: Count | None = None
    suppress_tokens: Annotated[list[TokenId], _FEW] | None = None
    begin_suppress_tokens: Annotated[list[TokenId], _FEW] | None = None
    bad_words_ids: Annotated[list[Word], _FEW] | None = None
    sequence_bias: (
        Annotated[list[Annotated[list[Word | Number], Field(max_length=2)]], _FEW] | None
    ) = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: Annotated[list[TokenId], _FEW, BeforeValidator(_listed)] | None = None
    no_repeat_ngram_size: Annotated[Count, Field(le=32)] | None = None
    exponential_decay_length_penalty: (
        Annotated[list[Count | Growth], Field(max_length=2)] | None
    ) = None
    typical_p: Share | None = None
    top_h: Share | None = None
    epsilon_cutoff: Share | None = None
    eta_cutoff: Share | None = None
    remove_invalid_values: bool | None = None
    renormalize_logits: bool | None = None
    num_beams: Annotated[int, Field(ge=1, le=16)] | None = None
    length_penalty: Annotated[float, Field(ge=-16, le=16)] | None = None
    early_stopping: bool | None = None
    # A saved config has these too, and they change no answer.
    bos_token_id: Any = Field(default=None, exclude=True)
    pad_token_id: Any = Field(default=None, exclude=True)
    use_cache: Any = Field(default=None, exclude=True)
    transformers_version: Any = Field(default=None, exclude=True)
    from_model_config: Any = Field(default=None, exclude=True, alias="_from_model_config")

    @property
    def entries(self) -> int:
        lists = (
            self.suppress_tokens,
            self.begin_suppress_tokens,
            self.bad_words_ids,
            self.sequence_bias,
        )
        return sum(len(each or ()) for each in lists)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Ask(Sampling):
    """What all endpoints take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    generation_config: Annotated[Generation, BeforeValidator(_parsed)] = Generation()
    frequency_penalty: Number = 0.0
    logit_bias: Annotated[dict[Annotated[TokenId, BeforeValidator(int)], Number], _FEW] = {}
    stop: Stops | None = None
    user: str | None = None


class Conversation(Ask):
    """What chats and responses take. Most of it concerns OpenAI's own bookkeeping."""

    chat_template_kwargs: dict[str, Any] = {}
    parallel_tool_calls: bool = True
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: Literal["auto", "default"] = "auto"


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: ListOf[Tool]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Schema(Fields):
    name: str | None = None
    description: str | None = None
    body: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: ListOf[dict[str, Any]] = []
    tool_call_id: str | None = None
    # A client sends these back with an answer.
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None
    content: str | ListOf[dict[str, Any]] | None = None


class Chat(Conversation):
    messages: Annotated[ListOf[Message], Field(min_length=1)]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    reasoning_effort: str | None = None
    prediction: dict[str, Any] | None = None  # a hint for speed, which changes no answer
    modalities: ListOf[Literal["text"]] = []
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"


class Completion(Ask):
    prompt: str | ListOf[str] | ListOf[TokenId] | ListOf[ListOf[TokenId]]
    max_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    best_of: int | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    suffix: Literal[""] = ""


class Text(Fields):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class Response(Conversation):
    input: str | Annotated[ListOf[dict[str, Any]], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    text: Text = Text()
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    # Clients send these by habit. transformers' server passes over them too.
    include: ListOf[str] = []
    reasoning: dict[str, Any] = {}
    store: bool = False
