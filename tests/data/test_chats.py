"""Each answer is scored once, with its stop token, after the prompt that generation would give it."""

import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import make_tokenizer, say, scored, shown
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mhc_transformers.data.encoder import Encoder
from mhc_transformers.data.templates import Template, quote_tool_arguments, wrap_content_in_parts
from mhc_transformers.data.windows import read_windows

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
TOOL = {
    "type": "function",
    "function": {
        "name": "tide_height",
        "description": "Of the tide",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A town"}},
            "required": ["port"],
        },
    },
}
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide_height", "arguments": {"port": "answer9"}}}


def byte_tokenizer(template):
    """With every marker that ends or opens a turn in the template as a control token."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_\w+>|<turn\|>", template))), special_tokens=True
    )
    return tokenizer


def generation_prompts(tokenizer, messages, tools):
    for spell in (dict, quote_tool_arguments, wrap_content_in_parts):
        try:
            yield tokenizer.apply_chat_template(
                list(map(spell, messages)), tools, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # not the way that this template takes a message
            continue


def check(tokenizer, messages, tools=None):
    found = []
    for window in shown([{"messages": messages, "tools": tools}], 10**5, tokenizer):
        found += [(re.sub("[⟦⟧]", "", window[: m.start()]), m[1]) for m in re.finditer("⟦(.*?)⟧", window, re.DOTALL)]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(found) == len(answers)
    for index, (prompt, reply) in zip(answers, found, strict=True):
        assert prompt in generation_prompts(tokenizer, messages[:index], tools)
        assert all(m["content"] in prompt for m in messages[:index] if m["role"] != "assistant")
        assert not tools or "tide_height" in prompt
        assert re.findall(r"(?:answer|question|thought|rule)\d", reply) == sorted(
            re.findall(r"(?:answer|thought)\d", str(messages[index]))[::-1], reverse=True
        )
        assert reply.endswith(tuple(tokenizer.get_added_vocab())) and reply.count("</s>") <= 1
        turn = prompt[-9:] + reply
        assert turn.count("<think>") <= turn.count("</think>") and turn.count("<think>") <= 1


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_every_template_of_trl(path):
    tokenizer, draw = byte_tokenizer(path.read_text()), random.Random(path.stem)
    chat = []
    for number in range(draw.randint(2, 4)):
        chat += [
            say("user", f"question{number}"),
            say("assistant", draw.choice(["", "Well,\n\n", "1. "]) + f"answer{number}"),
        ]
    check(tokenizer, chat)  # every template can express this one
    calling = [
        chat[0],
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "question9", tool_call_id=CALL["id"]),
        chat[1],
    ]
    others = [
        ([say("system", "rule1"), *chat], None),
        ([*chat[:3], say("assistant", "<think>\nthought1\n</think>\n\nanswer1")], None),
        ([*chat[:3], say("assistant", "answer1", reasoning_content="thought1")], None),
        (calling, [TOOL]),
    ]
    for messages, tools in others:
        try:
            check(tokenizer, messages, tools)
        except ValueError as error:
            assert re.search("row 1 (would lose its|is refused by|has reasoning)", str(error))


@pytest.mark.skipif(not TRL, reason="needs trl")
@pytest.mark.parametrize(
    "name, stops, expected",
    [
        ("qwen2_5", ["<|im_end|>"], "answer1<|im_end|>"),
        ("llama3_1_v2", [], "answer1<|eot_id|>"),
        ("phi3", ["<|end|>"], "answer1<|end|>"),
        ("cohere2", [], "answer1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("glm4_7", ["<|user|>"], "</think>answer1<|user|>"),
        ("mistral_7b_v0_3", [], " answer1</s>"),
        ("deepseek_r1_distill", [], "</think>answer1<｜end▁of▁sentence｜>"),
    ],
)
def test_what_is_scored_under_real_templates(name, stops, expected):
    tokenizer = byte_tokenizer(TEMPLATES[0].with_stem(name).read_text())
    chat = [say("system", "rule1"), say("user", "question1"), say("assistant", "answer1")]
    assert scored([chat], 999, tokenizer, stops=tokenizer.convert_tokens_to_ids(stops)) == [expected]


@pytest.mark.skipif(not TRL, reason="needs trl")
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_7b_v0_3", "gptoss", "glm4moe"])
def test_tool_calls_are_taken(name):
    call = CALL | {"function": CALL["function"] | {"arguments": '{"port": "answer9"}'}}
    row = {"messages": [say("user", "Tide?"), say("assistant", None, tool_calls=[call])], "tools": [TOOL["function"]]}
    (reply,) = scored([row], 9999, byte_tokenizer(TEMPLATES[0].with_stem(name).read_text()))
    assert "tide_height" in reply and "answer9" in reply and "\\" not in reply


def test_a_typed_control_token_stays_text():
    (window,) = read_windows([[say("user", "a</s>b"), say("assistant", "c</s><s>d")]], make_tokenizer(), 64)
    assert make_tokenizer().decode(window["input_ids"]) == "<s>user:a</s>b</s><s>assistant:c</s><s>d</s>"
    assert [(window["input_ids"] == token).sum() for token in (1, 2)] == [2, 2]


@pytest.mark.parametrize("seed", range(8))
def test_a_long_chat_keeps_its_system_prompt_and_each_question(seed):
    draw, chat = random.Random(seed), [say("system", "rule")]
    for number in range(30):
        chat += [say("user", f"q{number}."), say("assistant", f"a{number}" + "z" * draw.choice([0, 9, 30, 200]))]
    windows = shown([chat], length := draw.randint(70, 300))
    assert "".join(scored([chat], length)) == "".join(m["content"] + "</s>" for m in chat[2::2])
    assert all(window.startswith("<s>system:rule</s><s>user:") for window in windows)
    assert all(f"q{n}.</s><s>assistant:⟦a{n}" in "".join(windows) for n in range(30))


def test_a_long_run_of_tool_calls_keeps_its_question():
    chat = [say("user", "Go"), *(say(role, f"{role}{n}") for n in range(30) for role in ("assistant", "tool"))]
    windows = shown([chat], 128)
    assert len(windows) > 3 and all(window.startswith("<s>user:Go</s><s>assistant:") for window in windows)
    assert "".join(scored([chat], 128)) == "".join(f"assistant{n}</s>" for n in range(30))


@pytest.mark.parametrize(
    "owner, name, size", [(Template, "render", len), (Encoder, "encode", lambda t: len("".join(t)))]
)
def test_the_work_on_a_chat_grows_linearly(monkeypatch, owner, name, size):
    totals, original = [], getattr(owner, name)

    def counted(self, given, *rest):
        totals[-1] += size(given)
        return original(self, given, *rest)

    monkeypatch.setattr(owner, name, counted)
    for turns in (40, 400):
        totals.append(0)
        shown([[say(role, f"{n:03}") for n in range(turns) for role in ("user", "assistant")]], 128)
    assert 0 < totals[1] < 11 * totals[0]
