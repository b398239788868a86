import json

import datasets
import numpy
import pytest
from helpers import TEXT, make_tokenizer, say, scored, shown
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from mhc_transformers import Data
from mhc_transformers.data import encoder, files
from mhc_transformers.data.batches import PackedDataset
from mhc_transformers.data.held_out import drop_identical_windows, split_eval_windows
from mhc_transformers.data.summary import describe_data
from mhc_transformers.data.windows import read_windows

CHAT = [say("user", "Q"), say("assistant", "A")]
ASKED = "<s>user:Q</s><s>assistant:⟦A</s>⟧"
SYSTEM = "<s>system:S</s>"


@pytest.mark.parametrize(
    "row, expected",
    [
        (CHAT, ASKED),
        ({"messages": json.dumps(CHAT), "id": 7}, ASKED),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ASKED),
        ({"messages": [say("user", [{"type": "text", "text": "Q"}]), say("model", "A")]}, ASKED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "label": True}, ASKED),
        ({"prompt": "Q", "completion": CHAT}, ASKED),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, ASKED),
        ({"instruction": "Q", "context": "C", "response": "A"}, ASKED.replace("Q", "Q\n\nC")),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]], "system": "S"}, SYSTEM + ASKED * 2),
        ({"system": "S", "prompt": "Q", "completion": "A"}, SYSTEM + ASKED),
        ({"prompt": CHAT + CHAT[:1], "completion": "A"}, ASKED.replace("⟦", "").replace("⟧", "") + ASKED),
        ([CHAT[0], say("assistant", "B", weight=0), *CHAT], "<s>user:Q</s><s>assistant:B</s>" + ASKED),
        ([CHAT[0], say("assistant", None), *CHAT], "<s>user:Q</s><s>assistant:</s>" + ASKED),
        ({"prompt": "1+1=", "completion": " two"}, "1+1=⟦ two</s>⟧"),
        ({"text": "a\n\nb", "label": 0}, "a⟦\n\nb</s>⟧"),
        ({"input_ids": [69, 70, 71, 0], "labels": [-100, -100, 71, 0], "attention_mask": [1, 1, 1, 0]}, "ab⟦c⟧"),
        ({"input_ids": numpy.array([69, 70, 71]), "completion_mask": [0, 1, 0]}, "a⟦b⟧c"),
    ],
)
def test_layouts(row, expected):
    assert shown([row], 128) == [expected]


@pytest.mark.parametrize(
    "row, cause",
    [
        ([say("narrator", "Q"), CHAT[1]], "role 'narrator'"),
        ([say("user", [{"type": "image"}]), CHAT[1]], "type 'image'"),
        ([say("user", "Q", images=["a.png"]), CHAT[1]], "'images'"),
        ([CHAT[0], say("assistant", "A", weight=0.5)], "weight 0.5"),
        ([CHAT[0], say("assistant", "", tool_calls=[{"function": {}}])], "no 'name'"),
        ([CHAT[0], say("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])], "not valid JSON"),
        ([CHAT[0], say("assistant", "", tool_calls=[{"name": "tide", "arguments": {}}])], "lose its tool call"),
        ([CHAT[0], say("assistant", "A", reasoning="why")], "lose its reasoning"),
        (CHAT * 1001, "limit for a chat is 2,000"),
        ({"messages": CHAT, "tools": [{"name": "tide"}]}, "lose its tools"),
        ({"messages": CHAT, "documents": [{"text": "Tides"}]}, "lose its documents"),
        ({"messages": CHAT, "images": ["a.png"]}, "only text"),
        ({"messages": [say("system", "T"), *CHAT], "system": "S"}, "that differ"),
        ({"messages": CHAT, "history": ["Q"]}, "pairs"),
        ({"messages": 3}, "not a list"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "label 0"),
        ({"prompt": "Q", "context": "C", "completion": "A"}, "'context'.*no place"),
        ({"text": "Q", "system": "S"}, "'system'.*no place"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "--completion-column"),
        ({"input_ids": [5, 6], "labels": [6, 7]}, "shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "another length"),
        ({"input_ids": [5, -1]}, "not all token ids"),
    ],
)
def test_a_row_that_cannot_be_followed_is_named(row, cause):
    with pytest.raises(ValueError, match=f"row 2 .*{cause}"):
        shown(["fine", row])


def test_named_columns():
    row = {"q": "Q", "a": "A", "context": "C"}
    assert shown(Data([row], prompt_column="q", completion_column="a")) == ["Q⟦A</s>⟧"]
    with pytest.raises(ValueError, match="one kind only"):
        shown(Data([row], prompt_column="q", text_column="a"))


def test_without_a_template():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    assert shown([{"instruction": "Q", "input": "C", "output": "A"}], 64, tokenizer) == ["Q\n\nC\n\n⟦A</s>⟧"]
    with pytest.raises(ValueError, match="row 1 is a chat.*--chat-template"):
        shown([CHAT], 64, tokenizer)


def test_a_table_adds_no_keys_to_a_call():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "</s>", "{{ m.tool_calls[0].function | tojson if m.tool_calls }}</s>"
    )
    calls = [{"name": "f", "arguments": {key: 1}} for key in "xy"]
    table = datasets.Dataset.from_list([{"messages": [CHAT[0], say("assistant", "", tool_calls=[c])]} for c in calls])
    assert [json.loads(text.removesuffix("</s>")) for text in scored(table, 128, tokenizer)] == calls


def test_what_was_understood_is_told():
    rows = [
        {"prompt": "\tQ", "completion": a, "label": label, "id": 1}
        for a, label in [("A", True), ("B", False), ("", True)]
    ]
    lines = describe_data(
        read_windows([*rows, "x" * 99, [say("assistant", "Hi"), *CHAT]], make_tokenizer(), 64), make_tokenizer()
    )
    assert lines == [
        "Read the given rows: 1 row(s) of prompt and completion, 1 row(s) of text, 1 row(s) of messages.",
        "Dropped 1 row(s) with a false label or a weight of 0.",
        "Dropped 1 row(s) that were empty or had no answer to score.",
        "Left 1 answer(s) unscored that were empty or came before any question.",
        "Split 1 text(s) into windows of 64 tokens.",
        "Columns not used: id.",
        "One row, with its scored part in ⟦ ⟧: ?Q⟦A</s>⟧",
    ]


def test_a_text_starts_as_the_tokenizer_starts_it():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<pad> <s> $A", None, [("<s>", 1), ("<pad>", 0)])
    assert shown(["abc", {"prompt": "a", "completion": "b"}], 8, tokenizer) == ["<pad><s>⟦abc</s>⟧", "<pad><s>a⟦b</s>⟧"]


def test_a_token_with_no_embedding_is_refused():
    with pytest.raises(ValueError, match="the token 'z'"):
        shown(["az"], vocabulary=80)


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_real_merges_give_the_tokens_of_the_whole_text(monkeypatch, kind):
    core = Tokenizer(models.BPE())
    options = {"add_prefix_space": False} if kind == "ByteLevel" else {"prepend_scheme": "first"}
    core.pre_tokenizer, core.decoder = getattr(pre_tokenizers, kind)(**options), getattr(decoders, kind)()
    core.train_from_iterator(
        TEXT[:30000].splitlines(), trainers.BpeTrainer(vocab_size=600, initial_alphabet=["\n", "Ċ"])
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    for module in (files, encoder):
        monkeypatch.setattr(module, "BLOCK", 900)
    (window,) = read_windows([TEXT[:9000]], tokenizer, 9000)
    assert window["input_ids"].tolist() == tokenizer(TEXT[:9000] + "</s>").input_ids
    (window,) = read_windows([{"prompt": "The value is ", "completion": "the same"}], tokenizer, 64)
    assert window["input_ids"][window["labels"] < 0].tolist() == tokenizer("The value is ").input_ids
    assert tokenizer.decode(window["input_ids"]) == "The value is the same</s>"


@pytest.mark.parametrize("length", [2, 3, 16, 40])
def test_a_long_answer_keeps_its_question(length):
    row = {"prompt": "Why? ", "completion": TEXT[:150]}
    assert "".join(scored([row], length)) == TEXT[:150] + "</s>"
    assert length < 16 or all(window.startswith("Why? ") for window in shown([row], length))
    assert shown([{"prompt": "x" * 99 + "?", "completion": "A"}], 16) == ["x" * 13 + "?⟦A</s>⟧"]


def texts(windows):
    return [make_tokenizer().decode(window["input_ids"]) for window in windows]


def test_held_out_rows_have_no_copy_in_training():
    rows = [TEXT[i : i + 50] for i in range(0, 10000, 50)]
    train, held = split_eval_windows(read_windows(rows * 3, make_tokenizer(), 32))
    assert not set(texts(train)) & set(texts(held)) and 512 <= held.scored < 700
    assert sorted(texts(held)) == sorted(texts(split_eval_windows(read_windows(rows[::-1], make_tokenizer(), 32))[1]))
    train, held = drop_identical_windows(*(read_windows(part, make_tokenizer(), 64) for part in (rows[:9], rows[7:12])))
    assert (len(train), len(held)) == (7, 5)
    train, held = drop_identical_windows(*(read_windows(rows[:10], make_tokenizer(), 64) for _ in range(2)))
    assert (len(train), len(held)) == (8, 2)
    with pytest.raises(ValueError, match="one distinct row"):
        split_eval_windows(read_windows([CHAT] * 9, make_tokenizer(), 64))


@pytest.mark.parametrize("size", [300, 1027, 3000])
def test_a_short_text_spares_enough_tokens(size):
    train, held = split_eval_windows(read_windows([TEXT[:size]], make_tokenizer(), 1024))
    assert train.scored + held.scored == size and min(512, size // 5) <= held.scored <= size // 5 + 3
    assert all(sum((w["labels"] >= 0).sum() for w in part) == part.scored for part in (train, held))


def test_packs_hold_every_row_once():
    rows = [TEXT[i : i + 3 + i % 47].strip() + "xy" for i in range(200)]
    windows = read_windows(rows, make_tokenizer(), 64)
    packs = list(PackedDataset(windows, windows.index["length"], 64))
    assert sorted(row for text in texts(packs) for row in text.split("</s>")[:-1]) == sorted(rows)
    assert len(packs) < 1.05 * windows.index["length"].sum() / 64 and all(len(p["labels"]) <= 64 for p in packs)
    assert all(((p["position_ids"] == 0) == (p["labels"] == -100)).all() for p in packs)
