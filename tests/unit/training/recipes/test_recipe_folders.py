"""Which files of a folder a recipe trains on, and what it says of the others."""

import json
from pathlib import Path

import pytest

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.core.data.splits import splits_of
from regrow.training.data import s3_files
from regrow.training.recipes import lines, sources
from tiny_recipes import assert_same_model, fit, tiny, write_lines


def find(names, data="d", **keys):
    for name in names.split():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).touch()
    files = sources.find(RecipeSpec(model="m", data=data, **keys))
    used = [" ".join(one.name.removeprefix("d/") for one in part) for part in files[:2]]
    return *used, "\n".join(files.remarks)


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("data/test-00000-of-00002.jsonl", "test"),
        ("Valid/0.jsonl", "validation"),
        ("wiki.valid.jsonl", "validation"),
        ("chatsTest.jsonl", "test"),
        ("testset.jsonl", "test"),
        ("unit_test_train.jsonl", "train"),
        ("train/unit_test.jsonl", "train"),
        ("train_test_split/val.jsonl", "validation"),
        ("latest_contest.jsonl", None),
    ],
)
def test_a_path_says_its_split(path, split):
    assert splits_of({path: False}) == {path: split}


@pytest.mark.parametrize(
    ("names", "keys", "training", "evaluation"),
    [
        ("train.jsonl test.jsonl more.json", {}, "more.json train.jsonl", "test.jsonl"),
        ("train.bin val.bin test.bin meta.pkl", {}, "train.bin", "val.bin"),
        ("train.jsonl test.jsonl", {"data": "d/*.jsonl"}, "train.jsonl", "test.jsonl"),
        ("train/a.txt dev/a.txt README.md", {"data": "d/*"}, "train/a.txt", "dev/a.txt"),
        ("train.jsonl test.jsonl", {"held_out": 0}, "train.jsonl", ""),
        ("train.jsonl test.jsonl", {"eval_data": "d"}, "train.jsonl", "test.jsonl"),
        ("a.jsonl b.jsonl", {"eval_data": "./d/b.jsonl"}, "a.jsonl", "b.jsonl"),
        ("a.jsonl", {"eval_data": "d"}, "a.jsonl", "a.jsonl"),
        ("test.jsonl", {"data": "d/test.jsonl"}, "test.jsonl", ""),
        ("test-1.jsonl", {"data": "d/test-*"}, "test-1.jsonl", ""),
        ("a.txt how-to-test.txt test.txt", {}, "a.txt how-to-test.txt", "test.txt"),
        ("a.md testing.md", {"data": "d/*.md"}, "a.md testing.md", ""),
        ("a.jsonl dataset_info.json b.md c.xml README.txt", {}, "a.jsonl", ""),
    ],
)
def test_every_file_is_used_as_its_name_says_or_is_reported(names, keys, training, evaluation):
    *used, said = find(names, **keys)
    assert used == [training, evaluation]
    for name in set(names.split()) - {*training.split(), *evaluation.split()}:
        assert f"d/{name}" in said


@pytest.mark.parametrize("name", ["b.parquet", "in/b.CSV", "b.jsonl.zst", "b.jsonl-00001"])
def test_data_that_cannot_be_read_is_refused(name):
    with pytest.raises(BadInput, match=f"recipe.data: d/{name} cannot be read"):
        find(f"a.jsonl {name}")


def test_a_folder_with_nothing_to_train_on_or_with_a_broken_link_is_refused():
    with pytest.raises(BadInput, match=r"no file is for training: d/test\.jsonl"):
        find("test.jsonl")
    Path("d/train.jsonl").symlink_to("gone")
    with pytest.raises(BadInput, match=r"d/train\.jsonl cannot be read: No such file"):
        find("")


@pytest.mark.extended
def test_a_prefix_in_s3_is_read_as_a_folder_is(aws):
    s3_files._client.cache_clear()  # another test's mock has gone

    def put(*names):
        for name in names:
            aws.client("s3").put_object(Bucket="team-bucket", Key=f"test/{name}", Body=b"{}")
        return find("", data="s3://team-bucket/test")

    training, evaluation, _ = put("a.jsonl", "val.jsonl", ".cache/b.jsonl")
    assert (training, evaluation) == tuple(f"s3://team-bucket/test/{n}.jsonl" for n in ("a", "val"))
    with pytest.raises(BadInput, match=r"test/b\.parquet cannot be read"):
        put("b.parquet")


def test_the_test_split_leaves_no_trace_in_the_model(capsys):
    Path("d").mkdir()
    train = write_lines("d/train.jsonl", *({"text": f"{n} is a number"} for n in range(40)))
    test = write_lines("d/test.jsonl", *({"text": "something else"} for _ in range(40)))
    output = fit(tiny(data="d", held_out="2%", steps=2), "folder")
    assert "1 file held out, as a split for evaluation: d/test.jsonl" in capsys.readouterr().out
    assert_same_model(output, fit(tiny(data=train, eval_data=test, held_out=0, steps=2)))


def read(text):
    Path("a.json").write_text(text)
    with Path("a.json").open("rb") as stream:
        return [record for _, record in lines.records(lines.numbered("a.json", stream))]


def test_chats_are_read_in_the_forms_that_other_tools_write():
    plain = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is 4."}]
    parts = [{"type": "text", "text": "It is"}, {"type": "text", "text": " 4."}]
    forms = [
        {"messages": plain},
        {"messages": [plain[0], {"role": "assistant", "content": parts}]},
        {
            "conversations": [
                {"from": "human", "value": "2+2?"},
                {"from": "gpt", "value": "It is 4."},
            ]
        },
    ]
    for text in ("\n".join(map(json.dumps, forms)), f"\n{json.dumps(forms, indent=1)}"):
        assert read(text) == [lines.Chat(plain, [1], None)] * 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[{"text": "a"}, {"txt": "b"}]', "a.json, item 2: has the keys"),
        ('\n[{"text": "a"},\n', r"a.json: is not JSON \(Expecting value at line 3"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "It must be text"),
    ],
)
def test_a_bad_array_or_an_image_is_explained(text, said):
    with pytest.raises(BadInput, match=said):
        read(text)
