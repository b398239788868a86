"""Cells as text, and chats in their many spellings as the messages that a template takes."""

import json
import math
from typing import Any

from .files import parse_json
from .records import MAX_MESSAGES, MAX_ROW, DataError, Message, create_length_error

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
SHAREGPT = {"from": "role", "value": "content"}
REASONING = ("reasoning_content", "thinking", "reasoning")
SWITCHES = ("weight", "train", "training", "loss", "loss_mask", "label")  # 0 or false: the message is context only
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")


def normalize_key(name: object) -> str:
    return str(name).strip().casefold()


def parse_text(value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, list | dict | bytes):
            raise DataError(f"has a {type(value).__name__} where text should be")
        if isinstance(value, float) and not math.isfinite(value):
            raise DataError(f"has {json.dumps(value)} where text should be")
        value = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if len(value) > MAX_ROW:
        raise create_length_error()
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError:
        raise DataError("holds half of a surrogate pair, which is not text") from None
    return value


def parse_json_cell(value: Any, kind: type, name: str) -> Any:
    """A list or an object, which tables often keep as a string of JSON."""
    try:
        value = parse_json(value) if isinstance(value, str) and value.strip() else value or kind()
    except ValueError as error:
        raise DataError(f"has {name} that are not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise DataError(f"has {name} that are not {'a list' if kind is list else 'an object'}")
    return value


def parse_objects(value: Any, name: str) -> list[dict[str, Any]]:
    return [
        parse_json_cell(item, dict, name)
        for item in parse_json_cell([value] if isinstance(value, dict) else value, list, name)
    ]


def parse_flag(name: str, value: Any) -> bool:
    if normalize_key(value) not in ("1", "1.0", "true", "0", "0.0", "false"):
        raise DataError(f"has the {name} {value!r}; only 0 or 1, or true or false, can be followed")
    return normalize_key(value) in ("1", "1.0", "true")


def parse_content(value: Any) -> str:
    if not isinstance(value, list):
        return parse_text(value)
    parts = [part if isinstance(part, dict) else {"text": part} for part in value]
    if other := next((part for part in parts if not str(part.get("type", "text")).endswith("text")), None):
        raise DataError(f"has content of the type {other['type']!r}, and only text can be read")
    return "".join(parse_text(part.get("text")) for part in parts)


def parse_function(value: dict[str, Any], name: str) -> dict[str, Any]:
    """A tool or a call of one, in the wrapping that templates expect."""
    wrapped = value if "function" in value else {"type": "function", "function": value}
    if not isinstance(wrapped["function"], dict) or "name" not in wrapped["function"]:
        raise DataError(f"has {name} with no 'name'")
    return wrapped


def parse_tool_call(value: dict[str, Any]) -> dict[str, Any]:
    call: dict[str, Any] = (
        {"type": "function"} | parse_function(value, "a tool call") | {key: value[key] for key in value.keys() & {"id"}}
    )
    arguments = parse_json_cell(call["function"].get("arguments"), dict, "a tool call's arguments")
    return call | {"function": call["function"] | {"arguments": arguments}}


def parse_message(given: dict[str, Any]) -> tuple[Message, bool]:
    """The message, and whether it may be scored."""
    if len(given) == 2 and given.get("role") in ("user", "assistant", "system") and type(given.get("content")) is str:
        return {"role": given["role"], "content": parse_text(given["content"])}, True
    message = {SHAREGPT.get(normalize_key(key), normalize_key(key)): item for key, item in given.items()}
    is_blank = message == {"role": "assistant"}  # what a table leaves of an empty answer
    if "role" not in message or not (is_blank or message.keys() & {"content", "tool_calls", "function_call"}):
        raise DataError("has a message that lacks a 'role' or a 'content'")
    message = {key: item for key, item in message.items() if item is not None}
    role, content = normalize_key(message.get("role")), message.get("content")
    if role not in ROLES:
        raise DataError(f"has a message with the role {role!r}; the roles are system, user, assistant and tool")
    if media := [key for key in MEDIA if message.get(key)]:
        raise DataError(f"has a message with {media[0]!r}, and only text can be read")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        calls, content = f"[{content}]" if isinstance(content, str) and content.lstrip()[:1] == "{" else content, ""
    if ROLES[role] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": ROLES[role], "content": parse_content(content)}
    if calls := parse_objects(calls, "tool calls"):
        message["tool_calls"] = list(map(parse_tool_call, calls))
    if reasoning := next(filter(None, [parse_text(message.pop(key, None)) for key in REASONING]), None):
        message |= dict.fromkeys(REASONING[:2], reasoning)
    return message, all([parse_flag(key, message.pop(key)) for key in SWITCHES if key in message])


def parse_messages(value: Any) -> list[tuple[Message, bool]]:
    given = parse_objects(value, "messages")
    if len(given) > MAX_MESSAGES:
        raise DataError(f"has {len(given):,} messages, and the limit for a chat is {MAX_MESSAGES:,}")
    messages = list(map(parse_message, given))
    if sum(len(message["content"]) for message, _ in messages) > MAX_ROW:
        raise create_length_error()
    return messages
