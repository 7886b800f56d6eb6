"""A file reads the same however it was saved, or else the message names the cause."""

import gzip
import io
import json
import re
import unicodedata
from pathlib import Path

import pytest

from harness import FIXTURES
from in_process_cli import regrow
from regrow.core.common.errors import BadInput
from regrow.core.common.fields import Section
from regrow.core.config.parsing import MAX_DEPTH, json_value, yaml_document
from regrow.infra.analysis import traces
from regrow.infra.cluster import cluster_file
from regrow.infra.jobs import specs
from regrow.infra.providers.local.provider import read_capacity
from regrow.training.recipes import lines

JOURNAL = (FIXTURES / "journal-2.jsonl").read_text()
JOB = "name: café\ncommand: [-m, train]\nnodes: 4\nsetup: |\n  one\n  two\n"
CLUSTER = "name: café\nnodes: 4\nteams:\n  équipe: {quota: 2}\n"
MANIFEST = """\
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: café}
spec:
  replicaSpecs:
    - replicas: 4
      template:
        spec:
          containers:
            - image: trainer
              command: [bash, -c]
              args:
                - |
                  hyperpodrun \\
                    train.py
"""
CAPACITY = "0,add,né\n0,add,b\n60000,remove,né\n90000,add,c\n"
REPAIRS = """[{"node_id": "né", "event_time": 1, "event_type": "fault_start"},
{"node_id": "né", "event_time": 2, "event_type": "fault_end"}]
"""
LOG = "démarrage\nNVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"


def saved(content, name="file.yaml"):
    (folder := Path("my données (copy 2) [old]")).mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def job(text):
    return specs.from_file(saved(f"command: [-m, train]\n{text}"))


def text_of(path):
    with path.open("rb") as stream:
        return [line for _, line in lines.numbered(path.name, stream)]


def records_of(path):
    with path.open("rb") as stream:
        return [lines.parse(*one) for one in lines.numbered(path.name, stream)]


# With each, a fact of its result.
FILES = {
    "job": (JOB, specs.from_file, lambda spec: spec.setup == "one\ntwo\n"),
    "cluster": (CLUSTER, cluster_file.load, lambda spec: spec.teams["équipe"].quota == 2),
    "manifest": (MANIFEST, specs.from_file, lambda spec: spec.command == ["train.py"]),
    "csv": (CAPACITY, traces.read, lambda trace: trace.faults[0].away == 30),
    "json": (REPAIRS, traces.read, lambda trace: trace.servers == 1),
    "jsonl": ('{"text": "né"}\n{"text": "b"}\n', records_of, lambda all_: all_ == ["né", "b"]),
    "text": ("Un café.\nTwo.\n", text_of, lambda found: found == ["Un café.\n", "Two.\n"]),
    "journal": (JOURNAL, traces.read, lambda trace: trace.failures),
    "capacity": ("12\n", read_capacity, lambda number: number == 12),
    "log": (LOG, lambda path: regrow("diagnose", path), lambda said: "reboot (xid_79)" in said),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_byte_order_mark_and_any_line_end_give_the_same(kind):
    text, read, is_right = FILES[kind]
    assert is_right(clean := read(saved(text)))
    for encoding in ("utf-8", "utf-8-sig"):
        for end in ("\n", "\r\n", "\r"):
            assert read(saved(text.replace("\n", end).encode(encoding))) == clean, (encoding, end)


@pytest.mark.parametrize("kind", list(FILES)[:7])
def test_a_windows_code_page_is_not_guessed_at(kind):
    text, read, _ = FILES[kind]
    line = text[: text.index("é")].count("\n") + 1
    with pytest.raises(
        BadInput, match=f"line {line}: is not UTF-8 text, .* 0xe9. Save .* as UTF-8"
    ):
        read(saved(text.encode("cp1252")))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("command", [["validate"], ["govern"], ["plan", "--trace"], ["diagnose"]])
def test_a_file_in_a_wide_encoding_is_refused_with_the_fix(command, encoding):
    said = regrow(*command, path := saved(JOB.encode(encoding)), code=2)
    assert re.search(f"{re.escape(str(path))}.* is not UTF-8 text, .* Save .* as UTF-8", said)


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_bad_byte_far_into_a_file_is_named_by_its_line(end):
    with pytest.raises(BadInput, match="line 5001: is not UTF-8"):
        text_of(saved("né".encode().join([end] * 5000) + b"caf\xe9"))


@pytest.mark.parametrize("kind", list(FILES)[:5])
def test_an_accent_in_a_name_may_be_a_character_of_its_own(kind):
    text, read, _ = FILES[kind]
    assert read(saved(text.replace("é", "e\u0301", 1))) == read(saved(text))


def test_a_path_whose_accents_differ_from_the_disk_s_is_explained():
    Path(unicodedata.normalize("NFD", "entraîner.py")).touch()
    (path := Path("job.yaml")).write_text("command: [entraîner.py]")
    with pytest.raises(BadInput, match="looks the same has its accents in Unicode's NFD"):
        specs.from_file(path)


@pytest.mark.parametrize("log", [LOG.encode("cp1252"), bytes(4096) + LOG.encode()])
def test_a_log_is_read_whatever_else_is_in_it(log):
    assert "reboot (xid_79)" in regrow("diagnose", saved(log))


def test_data_that_was_joined_and_zipped_on_windows_is_read():
    joined = '{"text": "a"}\r\n'.encode("utf-8-sig") * 2
    assert records_of(saved(joined, "a.jsonl")) == ["a", "a"]
    zipped = gzip.compress('{"text": "é"}\r\n'.encode("utf-8-sig"))
    assert records_of(saved(zipped, "a.jsonl.gz")) == ["é"]


def test_an_emoji_that_json_writes_as_two_escapes_is_one_character():
    text = json.dumps({"command": ["-m", "train", "\U0001f331"]})
    assert specs.from_file(saved(text, "job.json")).command[2] == "\U0001f331"


@pytest.mark.parametrize(
    "thousand",
    ["1_000", "1e3", "1000.0", '"1000"', "+1000", "\u0661\u0660\u0660\u0660", "1000\xa0"],
)
def test_a_number_in_another_spelling_is_the_same_number(thousand):
    bare = thousand.strip('"')
    spec = job(
        f"nodes: {thousand}\nprocs_per_node: {thousand}\nelastic: {{sizes: [{thousand}]}}\n"
        f"recovery: {{join_timeout: {thousand}}}\n"
        f"checkpoints: {{every: {bare} steps, snapshot_memory: {bare} MB}}"
    )
    assert {spec.nodes, spec.procs_per_node, *spec.elastic.sizes} == {1000}
    assert (spec.recovery.join_timeout, spec.checkpoints.every.steps) == (1000, 1000)
    assert spec.checkpoints.snapshot_memory == 10**9
    assert cluster_file.load(saved(f"nodes: {thousand}")).nodes == 1000
    assert specs.from_file(saved(MANIFEST.replace(": 4", f": {thousand}"))).nodes == 1000
    assert read_capacity(saved(bare)) == 1000
    assert traces.read(saved(f"0,add,a\n{thousand},remove,a")).seconds == 1


def test_no_section_has_a_whole_number_that_is_read_in_another_way():
    def sections(base):
        return [one for kind in base.__subclasses__() for one in (kind, *sections(kind))]

    plain = [
        f"{section.__name__}.{name}"
        for section in sections(Section)
        for name, field in section.model_fields.items()
        if field.annotation in (int, int | None) and "_parse_whole" not in str(field.metadata)
    ]
    assert not plain, "use units.Whole"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodes: 1,000", "nodes: '1,000' must be a whole number. .* nothing between its thousands"),
        ("nodes: 1.000", "nodes: '1.000' must be a whole number. .* nothing between its thousands"),
        ("nodes: 1\u202f000", "nothing between its thousands"),
        ("health:\n  straggler_ratio: 1,5", "'1,5' must be a number. .* point before its decimals"),
        ("health:\n  straggler_ratio: \u0662", "the digits 0 to 9"),
        ("recovery:\n  join_timeout: 0,5h", "point before its decimals"),
        ("health: {straggler_ratio: 1,5}", "health.5: unknown key. Inside { }, a comma ends"),
        ("nodes:\xa04\nspares: 1", "line 3: not valid YAML: .* no-break space"),
        ("env:\n\xa0\xa0A: b", "line 3: .* no-break space"),
        ("checkpoints:\n  keep:\xa02", "checkpoints: .* no-break space"),
        ("health: {checks: {probes: [{name: a, command: b\xa0c}]}}", "no-break space"),
        ("env:\n\tA: b", "line 3: .* not with tabs"),
        ("```", "line 2: .* Markdown"),
        ("env: {A: \u201cb: c\u201d}", "Curly quotes"),
        ("env: {A: !hunter2 }", "line 2: has an unknown tag. Put quotes"),
        ("env: {A: *hunter2 }", "line 2: has an alias .* Put quotes"),
        ("env: {A: \x1b}", r"line 2: has the character U\+001B"),
        ('env: {A: "\\U00110000"}', "escape .* out of range"),
        ("env: {<<: a}", "`<<` takes a mapping"),
        ("---\nnodes: 2", "holds 2 documents"),
        ("health: {signals: {a: {action: fail, pattern: '(a{999}){999}'}}}", "repeats spelled out"),
        (f"provider: {{kind: slurm, time_limit: '1:1:{'9' * 400}'}}", "Slurm's form"),
        ("elastic: {max_nodes: 2, scale_config: {2: {}, 2.0: {lr: 1}}}", "has the size 2 twice"),
    ],
)
def test_what_cannot_be_read_has_its_cause_named(text, said):
    with pytest.raises(BadInput, match=said) as caught:
        job(text)
    assert "hunter2" not in str(caught.value)


def test_a_leading_zero_is_not_octal_and_is_refused_where_kubectl_would_take_it_so():
    assert job("nodes: 010").nodes == 10
    with pytest.raises(BadInput, match="'010' is octal to kubectl, which reads it as 8"):
        specs.from_file(saved(MANIFEST.replace(": 4", ": 010")))


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        ("job", f"{JOB}'nodes': 4", 'line 7: found duplicate key "nodes"'),
        ("job", '{"command": ["a"], "env": {"A": "1", "A": "2"}}', 'duplicate key "A"'),
        ("job", f"{JOB}env: {{<<: {{A: 1, A: 2}}}}", 'duplicate key "A"'),
        ("cluster", f"{CLUSTER}  e\u0301quipe: {{quota: 1}}", "line 5: found duplicate key"),
        ("manifest", f"{MANIFEST}      replicas: 2", 'line 16: found duplicate key "replicas"'),
        ("json", REPAIRS.replace("1,", '1, "event_time": 0,'), 'duplicate key "event_time"'),
        ("csv", f"time,node,node\n{CAPACITY}", "line 1: has the duplicate heading 'node'"),
        ("csv", CAPACITY.replace(",b", ',"b'), "line 2: a quote is still open"),
        ("jsonl", '{"text": "a", "text": "b"}', 'line 1: has the duplicate key "text"'),
        ("journal", JOURNAL.replace("{", '{"time": 0, ', 1), 'line 1: has the duplicate key "time'),
        ("journal", JOURNAL.replace('"node-1"', '"other"', 1), "its events do not fit together"),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_is_dropped_in_silence(kind, text, said):
    with pytest.raises(BadInput, match=said):
        FILES[kind][1](saved(text))


def test_a_key_may_override_what_a_merge_brings():
    merged = "<<: [{replicas: 7, spares: 1}, {spares: 2}]\n      replicas: 4"
    spec = specs.from_file(saved(MANIFEST.replace("replicas: 4", merged)))
    assert (spec.nodes, spec.spares) == (4, 1)


def doubling(first, then):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {then.replace('*', f'*a{n}')}\n" for n in range(90)
    )


TOO_MUCH = {
    "size": ("#" * 2**20, "larger than 1 MiB"),
    "values": (f"a: [{'a,' * 400_000}]", "goes past 20,000 values"),
    "flow nesting": (f"a: {'[' * 100_000}", "more than 64 levels"),
    "block nesting": (f"a:\n{'- ' * 100_000}", "more than 64 levels"),
    "aliases": (doubling("[a]", "[*, *]"), "goes past 20,000 values"),
    "merges": (doubling("{a: b}", "{a: *, b: *, <<: *}"), "goes past 20,000 values"),
    "aliases of text": (doubling("a" * 9000, "[*, *]"), "1,048,576 characters"),
    "nesting by aliases": (doubling("a", "[*]"), "more than 64 levels"),
    "an alias of itself": ("a: &a [*a]", "no whole anchor"),
}


@pytest.mark.parametrize("excess", TOO_MUCH)
def test_a_file_past_a_limit_is_refused(excess):
    text, said = TOO_MUCH[excess]
    assert said in regrow("validate", saved(MANIFEST + text), code=2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "FILE"], "larger than 1 MiB"),
        (["govern", "FILE"], "larger than 1 MiB"),
        (["launch", "--job", "FILE", "train.py"], "larger than 1 MiB"),
        (["plan", "--trace", "FILE"], "larger than 64 MiB"),
    ],
)
def test_a_file_with_no_end_is_refused(words, said):
    Path("train.py").touch()
    Path("endless.yaml").symlink_to("/dev/zero")
    assert said in regrow(*(word.replace("FILE", "endless.yaml") for word in words), code=2)


def test_the_limit_of_nesting_is_the_same_in_yaml_and_json():
    deepest = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    for read in (json_value, lambda text: yaml_document(text, "file")):
        assert read(deepest) == json.loads(deepest)
        for text in (f"[{deepest}]", "[" * 10**5):
            with pytest.raises(ValueError, match="more than 64 levels"):
                read(text)


def test_a_very_long_line_is_text_but_no_record(monkeypatch):
    for module in ("regrow.core.common.text", "regrow.training.recipes.lines"):
        monkeypatch.setattr(f"{module}.LONGEST_LINE", 20)
    long = json.dumps({"text": "a" * 30})
    found = list(lines.numbered("a", io.BufferedReader(io.BytesIO(f"{long}\nb".encode()))))
    assert "".join(part for _, part in found) == f"{long}\nb"
    assert [where.line for where, _ in found] == [1, 1, 1, 2]
    with pytest.raises(BadInput, match="line 1: has 20 characters or more"):
        lines.parse(*found[0])


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("A=a; " + "A=$A$A; " * 60, "longer than 32,768 characters"),
        ("A=(a); " + "A=(${A[@]} ${A[@]}); " * 60, "longer than 32,768 characters"),
        ("a " * 20_000, "longer than 32,768 characters"),
        ("nice -a " * 60, "too many programs"),
        ("A=(" * 1000 + ")" * 1000, "too deeply"),
        ('"$(' * 1000, "too deeply"),
        ("wandb login a\n" * 101, "over 100 secrets"),
    ],
    ids=lambda value: value[:16],
)
def test_a_script_that_would_take_for_ever_is_refused(script, said):
    block = json.dumps(f"{script}\nhyperpodrun train.py")
    assert said in regrow("validate", saved(f"{MANIFEST.partition('|')[0]}{block}"), code=2)


def test_a_variable_may_build_on_its_earlier_value_but_not_without_end():
    twice = [{"name": "A", "value": "a"}, {"name": "A", "value": "$(A):b"}]
    spec = specs.from_file(saved(f"{MANIFEST}              env: {json.dumps(twice)}"))
    assert spec.env == {"A": "a:b"}
    env = [{"name": "A", "value": "a"}, *[{"name": "A", "value": "$(A)$(A)"}] * 60]
    text = f"{MANIFEST}              env: {json.dumps(env)}"
    assert "longer than 32,768 characters" in regrow("validate", saved(text), code=2)
