"""What a chat template gives generation as its prompt, and what the model should then write."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

import jinja2

from ..integrations.transformers import compile_chat_template
from .encoder import BREAK
from .records import DataError, Message

QUESTION, ANSWER, FOLLOWING = "mhc0question", "mhc0answer", "mhc0following"  # stand-ins that no template alters
THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
RENDERING_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)


def create_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def compile_alternatives(tokens: Any) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)
    elif isinstance(value, str):
        yield value


def is_rendered(part: str, text: str) -> bool:
    """Templates trim, quote and reflow what they are given, so its first and last words will do."""
    if part.strip() in text:
        return True
    words = re.findall(r"\w+", part[:200]) + re.findall(r"\w+", part[-200:])
    return bool(words) and all(word in text or json.dumps(word)[1:-1] in text for word in words)


def iterate_required_parts(message: Message, is_answer: bool) -> Iterator[tuple[str, str]]:
    """What must reach the model. Templates are right to drop the reasoning of earlier answers."""
    role, content = message["role"], message["content"]
    thought, closed, reply = content.rpartition("</think>") if role == "assistant" else ("", "", content)
    yield f"{role} message", reply
    for call in message.get("tool_calls", ()):
        yield from (
            ("tool call", part) for part in iterate_strings([call["function"][k] for k in ("name", "arguments")])
        )
    if is_answer:
        yield "reasoning", thought.replace("<think>", "")
        yield "reasoning", message.get("reasoning_content", "")


def wrap_content_in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def quote_tool_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


class Template:
    """A tokenizer's chat template on one day. `stops` are the ids at which the model's generation ends."""

    def __init__(self, tokenizer: Any, stops: list[int], today: datetime) -> None:
        self.tokenizer, self.today, self.texts = tokenizer, today, dict[bool, str]()
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.stops = [added[index].content for index in (*stops, tokenizer.eos_token_id) if index in added]
        self.stop, self.added = (
            compile_alternatives(self.stops),
            compile_alternatives(token.content for token in added.values()),
        )
        control = {token.content for token in added.values() if token.special or token.content.startswith("<|")}
        self.control = compile_alternatives({*control, *self.stops} - {"<think>", "</think>"})
        self.variables = {**tokenizer.special_tokens_map, "tools": None, "documents": None}
        self.used_stops: set[str] = set()

    def text(self, has_tools: bool) -> str:
        if has_tools not in self.texts:
            source = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
            self.texts[has_tools] = TODAY.sub(lambda found: json.dumps(self.today.strftime(found[2])), source)
        return self.texts[has_tools]

    def escape_control_tokens(self, value: Any) -> Any:
        """With a break inside each control token that was typed, so that it stays text."""
        if isinstance(value, str):
            return self.control.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.escape_control_tokens(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape_control_tokens, value))
        return (
            value if isinstance(value, int | float | None) else str(value)
        )  # a template could call an object's methods

    def render(self, messages: list[Message], options: dict[str, Any], prompt: bool = False) -> str:
        template = compile_chat_template(self.text("tools" in options))
        return template.render(self.variables | options | {"messages": messages, "add_generation_prompt": prompt})

    def render_turn(self, messages: list[Message], options: dict[str, Any], new: list[Message]) -> tuple[str, str]:
        """The prompt for the last message, and that answer up to its stop token. The `new` ones must be in the prompt.

        Templates differ in how they take a message, so each way is tried.
        """
        errors = []
        for spell in (dict, quote_tool_arguments, wrap_content_in_parts):
            try:
                return self.render_turn_with(messages, options, new, spell)
            except DataError as error:
                errors.append(error)
            except RENDERING_ERRORS as error:
                errors.append(DataError(f"is refused by the chat template ({error})"))
        raise errors[0]

    def render_turn_with(
        self, messages: list[Message], options: dict, new: list[Message], spell: Any
    ) -> tuple[str, str]:
        *context, answer = messages
        prompt = self.render(list(map(spell, context)), options, True)
        tools = [tool["function"]["name"] for tool in options.get("tools", ())]
        asked = [part for message in new for part in iterate_required_parts(message, False)] + [
            ("tools", name) for name in tools
        ]
        self.require(asked + [("documents", d.get("text", "")) for d in options.get("documents", ())], prompt)

        def written(message: Message) -> str:
            whole = self.render([*map(spell, context), spell(message)], options)
            return (
                whole[len(prompt) :]
                if whole.startswith(prompt)
                else self.realign_answer(context, message, options, spell)
            )

        thought = THOUGHT.match(answer["content"]) if "</think>" in answer["content"] else None
        if (
            thought
            and "reasoning_content" not in answer
            and re.search(r"reasoning_content|\.thinking", self.text(bool(tools)))
        ):
            apart = dict.fromkeys(("reasoning_content", "thinking"), thought[1].strip())
            reply = written(answer | apart | {"content": answer["content"][thought.end() :]})
        else:
            reply = written(answer)
        if thought and not is_rendered(
            thought[1], reply
        ):  # the template cuts reasoning, as it should from earlier turns
            bare = written(answer | {"content": ANSWER})
            reply = bare.replace(ANSWER, answer["content"]) if bare.lstrip().startswith(ANSWER) else reply
        if OPEN_THOUGHT.search(prompt[-20:]):
            reply = re.sub(r"\A\s*<think>\n?", "", reply)
            reply = reply if "</think>" in reply else f"</think>{reply}"
        self.require(list(iterate_required_parts(answer, True)), reply)
        arguments = [call["function"]["arguments"] for call in answer.get("tool_calls", ())]
        if any(given and isinstance(given, dict) and repr(given) in reply for given in arguments):
            raise DataError("has arguments that the chat template prints as Python, not as JSON")
        if spell is quote_tool_arguments and any(
            json.dumps(json.dumps(a, ensure_ascii=False), ensure_ascii=False) in reply for a in arguments
        ):
            raise DataError("has arguments that the chat template quotes twice")
        return prompt, self.truncate_at_stop(reply, "tool_calls" in answer)

    def require(self, parts: list[tuple[str, str]], text: str) -> None:
        if lost := next((name for name, part in parts if not is_rendered(part, text)), None):
            raise DataError(f"would lose its {lost} under the chat template. Name another with --chat-template")

    def realign_answer(self, context: list[Message], answer: Message, options: dict[str, Any], spell: Any) -> str:
        """The answer's text, where the finished chat doesn't start with the prompt: from the last message's end on."""
        marked = [*map(spell, context[:-1]), spell(context[-1] | {"content": context[-1]["content"] + QUESTION})]
        texts = self.render(marked, options, True), self.render([*marked, spell(answer)], options)
        if not all(QUESTION in text for text in texts):
            raise DataError(f"would lose its {context[-1]['role']} message under the chat template")
        opening, reply = (text.rpartition(QUESTION)[2] for text in texts)
        shared = re.sub(r"<[^<>]*\Z", "", commonprefix([opening, reply]))  # not half of a tag
        extra = opening[len(shared) :]
        if "reasoning_content" in answer and extra.strip() and not OPEN_THOUGHT.search(opening):
            raise DataError(
                "has reasoning, and the chat template's prompt leaves no room for any. "
                'Give the row "chat_template_kwargs": {"enable_thinking": true}'
            )
        return reply[len(shared) :]

    def truncate_at_stop(self, reply: str, is_call: bool) -> str:
        """Up to the token that ends it: a stop token in it or after it, else the template's own end of a turn."""
        if found := self.stop.search(reply):
            self.used_stops.add(found[0])
            return reply[: found.end()]
        stop = self.following_stops[is_call]
        closed = reply.removesuffix(self.trailer).rstrip()
        last = [found for found in self.added.finditer(closed[-200:])][-1:]
        if not stop and self.ends_turns and last and closed.endswith(last[0][0]):
            self.used_stops.add(last[0][0])
            return closed
        if not (stop := stop or self.tokenizer.eos_token or next(iter(self.stops), None)):
            raise DataError("can't be given a stop token: neither the chat template nor the tokenizer has one")
        self.used_stops.add(stop)
        return reply + stop

    def render_probe(self, messages: list[Message], start: str, prompt: bool = False) -> str:
        """What the template writes after `start`, up to the following message. Empty if it can't take this chat."""
        for spell in (dict, quote_tool_arguments, wrap_content_in_parts):
            try:
                text = self.render(list(map(spell, messages)), {}, prompt)
            except RENDERING_ERRORS:
                continue
            if start in text:
                return text.rpartition(start)[2].partition(FOLLOWING)[0]
        return ""

    @cached_property
    def ending(self) -> str:
        return self.render_probe([create_message("user", QUESTION), create_message("assistant", ANSWER)], ANSWER)

    @cached_property
    def ends_turns(self) -> bool:
        return bool(self.added.search(self.ending))

    @cached_property
    def trailer(self) -> str:
        """The next answer's header, in a template that adds it whether asked or not."""
        first = self.added.search(self.ending)
        is_always = first and self.render_probe([create_message("user", QUESTION)], QUESTION, True) == self.ending
        return self.ending[first.end() :] if first and is_always else ""

    @cached_property
    def following_stops(self) -> list[str | None]:
        """The stop token that opens the next message, after an answer and after a tool call."""
        call = {"id": "mhc0call0", "type": "function", "function": {"name": "f", "arguments": {"x": ANSWER}}}
        chats = (
            [create_message("assistant", ANSWER), create_message("user", FOLLOWING)],
            [
                create_message("assistant", "") | {"tool_calls": [call]},
                create_message("tool", FOLLOWING) | {"tool_call_id": call["id"]},
            ],
        )
        found = (
            self.stop.search(self.render_probe([create_message("user", QUESTION), *chat], ANSWER)) for chat in chats
        )
        return [match and match[0] for match in found]
