"""How OpenAI-compatible servers differ, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

Way = Literal["tool_choice", "named", "required", "schema", "prompt"]
"""A way to force a call.

`tool_choice` names a lone tool and says "required" for several; `named` and `required` are for
servers that know only that form. `schema` is a JSON-schema response format, and `prompt` just asks.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """What one kind of server needs.

    Attributes:
        base_url: The usual address.
        key_variables: Environment variables that may hold the key; the first that is set counts.
        hosted: The usual address needs a key.
        forcing: Ways to force a call, best first. The last is `prompt`, which nothing refuses.
        patience: How often in a row a way may be ignored before one that works replaces it.
        limit_field: The request field that caps a reply.
        temperature: The lowest and highest temperature that the server takes.
        echo: Fields of a reply, or of its calls, that go back in later requests.
        needs_reasoning: An assistant message must have `reasoning_content`, if only an empty one.
        stand_in_signature: What signs a call that another model, or the engine, made.
    """

    base_url: str | None = None
    key_variables: tuple[str, ...] = ()
    hosted: bool = False
    forcing: tuple[Way, ...] = ("tool_choice", "schema", "prompt")
    patience: int = 3
    limit_field: str = "max_tokens"
    temperature: tuple[float, float] = (0.0, 2.0)
    echo: tuple[str, ...] = ()
    needs_reasoning: bool = False
    stand_in_signature: str | None = None


PROFILES: Mapping[str, Profile] = MappingProxyType(
    {
        "openai": Profile(
            base_url="https://api.openai.com/v1",
            key_variables=("OPENAI_API_KEY",),
            hosted=True,
            limit_field="max_completion_tokens",
        ),
        "glm": Profile(
            base_url="https://open.bigmodel.cn/api/paas/v4",
            key_variables=("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
            hosted=True,
            forcing=("prompt",),
            temperature=(0.01, 0.99),
            echo=("reasoning_content",),
        ),
        "qwen": Profile(
            base_url="https://dashscope.aliyuncs.com/compatible-mode/v1",
            key_variables=("DASHSCOPE_API_KEY",),
            hosted=True,
            forcing=("named", "schema", "prompt"),
            temperature=(0.0, 1.99),
            echo=("reasoning_content",),
        ),
        "deepseek": Profile(
            base_url="https://api.deepseek.com",
            key_variables=("DEEPSEEK_API_KEY",),
            hosted=True,
            forcing=("tool_choice", "prompt"),
            echo=("reasoning_content",),
            needs_reasoning=True,
        ),
        "vllm": Profile(
            base_url="http://localhost:8000/v1",
            key_variables=("VLLM_API_KEY",),
            echo=("reasoning", "reasoning_content"),
        ),
        "llamacpp": Profile(
            base_url="http://localhost:8080/v1",
            key_variables=("LLAMA_API_KEY",),
            forcing=("required", "schema", "prompt"),
            echo=("reasoning_content",),
        ),
        "ollama": Profile(
            base_url="http://localhost:11434/v1",
            forcing=("schema", "prompt"),
            echo=("reasoning",),
        ),
        "gemini": Profile(
            base_url="https://generativelanguage.googleapis.com/v1beta/openai",
            key_variables=("GEMINI_API_KEY",),
            hosted=True,
            limit_field="max_completion_tokens",
            echo=("extra_content",),
            stand_in_signature="skip_thought_signature_validator",
        ),
        "mistral": Profile(
            base_url="https://api.mistral.ai/v1",
            key_variables=("MISTRAL_API_KEY",),
            hosted=True,
            temperature=(0.0, 1.0),
        ),
        "generic": Profile(
            patience=1,
            echo=("reasoning_content", "reasoning", "reasoning_details", "extra_content"),
        ),
    }
)
