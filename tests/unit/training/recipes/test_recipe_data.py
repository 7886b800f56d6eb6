"""From a recipe's files to its samples."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.training.data import s3_files
from regrow.training.recipes import tokenizing, train_loop
from tiny_recipes import TEXT, tiny, write_lines

GOOD = b'{"text": "fine"}\n'


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))


def prepare(data, **keys):
    return train_loop.prepare(
        RecipeSpec(**tiny(data=data, **{"held_out": 0, "context": 99} | keys))
    )


def read(data, **keys):
    """Each sample's inputs and what is learned from it, as text."""
    prepared = prepare(data, **keys)
    decode = prepared.tokenizer.decode
    return sorted(
        (decode(inputs), decode(targets[targets >= 0]))
        for inputs, targets in prepared.datasets.training
    )


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def test_documents_are_packed_and_every_token_but_their_first_is_learned_once():
    Path("data/.hidden").mkdir(parents=True)
    for name in ("README.md", ".hidden/c.txt"):
        Path("data", name).write_text("not data")
    Path("data/a.txt").write_bytes(b"\xef\xbb\xbfab\r\ncd")
    Path("data/b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "efg", "id": 1}\n\n{"text": "h"}'))
    assert read("data", context=4) == [
        ("ab\nc", "b\ncd"),
        ("d<|end|>ef", "<|end|>fg"),
        ("g<|end|>h", "<|end|><|end|>"),
    ]


@pytest.mark.parametrize(
    "tokenizer", ["bytes", pytest.param("distilbert/distilgpt2", marks=pytest.mark.extended)]
)
def test_a_long_text_has_the_same_tokens_when_it_is_read_in_pieces(monkeypatch, tokenizer):
    for name in ("whole.txt", "pieces.txt"):
        Path(name).write_text(TEXT + TEXT.replace("\n", "  "))
    whole = read("whole.txt", tokenizer=tokenizer)
    monkeypatch.setattr(tokenizing, "_PIECE_CHARACTERS", 50)
    assert read("pieces.txt", tokenizer=tokenizer) == whole


def test_only_completions_and_the_assistants_turns_are_learned():
    lines = write_lines(
        "a.jsonl",
        {"prompt": "2+2=", "completion": "4", "text": None},
        {"messages": chat("a?", "é", "c?", "d")},
        {"prompt": chat("e?", "f", "g?"), "completion": [{"role": "assistant", "content": "h"}]},
    )
    pair, talk, continued = read(lines)
    assert pair == ("2+2=4", "4<|end|>")
    assert talk[0].startswith("<|start|>user\na?<|end|><|start|>assistant\né<|end|>")
    assert (talk[1], continued[1]) == ("é<|end|>d<|end|>", "h<|end|>")


def test_a_template_may_print_the_date_and_treat_the_last_turn_differently():
    Path("chat.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{{ '<|start|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    lines = write_lines("a.jsonl", {"messages": chat("same", "same", "c?", "d")})
    [(inputs, learned)] = read(lines, chat_template="chat.jinja")
    assert (inputs[:4], learned) == ("2025", "same<|end|>d<|start|>")


def test_lines_that_are_too_long_are_reported():
    pairs = [("a", "b"), ("a", "b" * 9), ("a" * 9, "b"), ("a" * 9, "b")]
    lines = write_lines("a.jsonl", *({"prompt": p, "completion": c} for p, c in pairs))
    datasets = prepare(lines, context=4).datasets
    assert sorted(len(inputs) for inputs, _ in datasets.training) == [2, 4]
    assert datasets.remarks == [
        "1 line cut to 4 tokens. The first is a.jsonl, line 2",
        "2 lines left out, with nothing to learn in 4 tokens. The first is a.jsonl, line 3",
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"text": "open', r"is not JSON \(Unterminated string starting at column 10"),
        (b"[", "one whole object on each line"),
        (b'"bare"', "not an object"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a"),
        (b'{"text": 7}', "`text` is 7. It must be text"),
        (b'{"text": null}', "`text` is null"),
        (b'{"body": "a"}', r'has the keys \["body"\]'),
        (b'{"prompt": "a"}', "has no `completion`"),
        (b'{"messages": "hi"}', "must be a list of messages"),
        (b'{"messages": [{"from": "human"}]}', "message 1 of `messages` is"),
        (b'{"messages": [{"role": "bot", "content": ""}]}', 'has the role "bot"'),
        (b'{"messages": [{"role": "user", "content": null}]}', "has the content null"),
        (json.dumps({"messages": chat("a?")}).encode(), "has no answer to learn"),
    ],
)
def test_a_bad_line_is_named_by_file_and_number(line, said):
    Path("a.jsonl").write_bytes(GOOD)
    Path("b.jsonl").write_bytes(GOOD + b"\n" + line + b"\n" + GOOD)
    with pytest.raises(BadInput, match=f"(?s)^b.jsonl, line 3: .*{said}"):
        prepare("*.jsonl")
    assert [path.suffix for path in Path("cache").iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("name", "content", "keys", "said"),
    [
        ("a.csv", b"a,b", {}, "a.csv cannot be read. A name must end in"),
        ("a.txt", b"", {}, "gives no sample. It is empty"),
        ("a.txt", "wide".encode("utf-16"), {}, "a.txt, line 1: is not UTF-8 text"),
        ("a.txt", "wide".encode("utf-16-le"), {}, "a.txt, line 1: is not text, as it has a NUL"),
        ("a.jsonl.gz", gzip.compress(GOOD * 9)[:-9], {}, r"a.jsonl.gz, line \d+: cannot be read"),
        ("a.txt", b"text", {"tokenizer": None}, "recipe.tokenizer: is required for a.txt"),
        ("a.txt", b"text", {"context": 5000}, "more than the model's 2048 positions"),
    ],
    ids=["csv", "empty", "utf-16", "utf-16-le", "cut-short", "no-tokenizer", "context"],
)
def test_a_bad_file_is_explained(name, content, keys, said):
    Path(name).write_bytes(content)
    with pytest.raises(BadInput, match=said):
        prepare(name, **keys)


def test_token_files_need_no_tokenizer_and_their_ids_are_checked():
    np.arange(41, dtype=np.uint32).tofile("a.bin")
    keys = {"tokenizer": None, "token_dtype": "uint32", "context": 4, "held_out": "20%"}
    training, held_out, _ = prepare("a.bin", config={"vocab_size": 41}, **keys).datasets
    firsts = [[int(inputs[0]) for inputs, _ in part] for part in (training, held_out)]
    assert (sorted(firsts[0] + firsts[1]), len(held_out)) == (list(range(0, 40, 4)), 2)
    with pytest.raises(BadInput, match="has the id 40, and the model's are 0 to 39"):
        list(prepare("a.bin", config={"vocab_size": 40}, **keys | {"held_out": 0}).datasets[0])


def test_an_empty_file_among_others_is_reported():
    Path("a.jsonl").write_bytes(GOOD)
    Path("b.json").write_text("[]")
    assert prepare("?.json*").datasets.remarks == ["1 file with nothing to read: b.json"]


def test_a_token_file_that_gives_no_sample_is_reported():
    for name, tokens in [("a.bin", 5), ("b.bin", 4)]:
        np.arange(tokens, dtype=np.uint16).tofile(name)
    [remark] = prepare("*.bin", context=4).datasets.remarks
    assert remark == f"1 file left out, as shorter than `context`: {Path('b.bin').absolute()}"


def test_data_is_tokenized_again_only_when_it_has_changed(monkeypatch):
    fill, filled = tokenizing._fill, []
    monkeypatch.setattr(tokenizing, "_fill", lambda *args: filled.append(fill(*args)))
    assert read("text.txt") == read("text.txt")
    assert len(filled) == 1
    Path("text.txt").write_text("new")
    assert read("text.txt") == [("new", "ew<|end|>")]


@pytest.mark.extended
def test_lines_are_read_from_s3(aws):
    s3_files._client.cache_clear()  # another test's mock has gone

    def put(body):
        aws.client("s3").put_object(Bucket="team-bucket", Key="data/a.jsonl", Body=body)

    put(GOOD)
    assert read("s3://team-bucket/data") == [("fine", "ine<|end|>")]
    put(GOOD + b"{")
    with pytest.raises(BadInput, match=r"s3://team-bucket/data/a\.jsonl, line 2: is not JSON"):
        read("s3://team-bucket/data")


@pytest.mark.extended
def test_a_real_chat_template_and_a_model_with_none():
    lines = write_lines("a.jsonl", {"messages": chat("Hi?", "Hello there.", "Sure?", "Yes.")})
    [(_, learned)] = read(lines, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert learned == "Hello there.<|im_end|>\nYes.<|im_end|>\n"
    with pytest.raises(BadInput, match=r"a\.jsonl, line 1: .* no chat template"):
        read(lines, tokenizer="distilbert/distilgpt2")
