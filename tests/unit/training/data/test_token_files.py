"""Token files on a disk, and in moto's S3."""

import io
from pathlib import Path

import numpy as np
import pytest

import regrow
from regrow.core.common.errors import BadInput
from regrow.training.data import s3_files


def samples(files):
    return [(x.tolist(), y.tolist()) for x, y in (files[i] for i in range(len(files)))]


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


FILES = {
    "tokens/a.bin": np.arange(8, dtype="uint16").tobytes(),
    "tokens/b.bin": b"",
    "tokens/c.npy": npy(np.arange(70_000, 70_004, dtype=">u4")),
    "tokens/notes.txt": b"not tokens",
}
WINDOWS = [
    ([0, 1, 2], [1, 2, 3]),
    ([3, 4, 5], [4, 5, 6]),
    ([70_000, 70_001, 70_002], [70_001, 70_002, 70_003]),
]


@pytest.fixture
def disk():
    Path("tokens").mkdir()
    for name, data in FILES.items():
        Path(name).write_bytes(data)


@pytest.fixture
def bucket(aws, monkeypatch, tmp_path):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(s3_files, "BLOCK_BYTES", 10)
    monkeypatch.setattr(s3_files, "_FREE_SHARE", 0)
    monkeypatch.setattr(s3_files, "_RETRY_SECONDS", 0)
    s3_files._client.cache_clear()
    for name, data in FILES.items():
        aws.write(f"regrow/{name}", data)
    return "s3://team-bucket/regrow/tokens"


@pytest.mark.usefixtures("disk")
def test_windows_follow_each_other_and_never_span_two_files():
    assert samples(regrow.TokenFiles("tokens", context=3)) == WINDOWS
    assert samples(regrow.TokenFiles([Path("tokens/*.bin")], context=3)) == WINDOWS[:2]


@pytest.mark.usefixtures("disk")
@pytest.mark.parametrize(
    ("place", "options", "said"),
    [
        ("nowhere", {}, "nothing is found at nowhere"),
        ("tokens", {"context": 8}, "no file has more than 8 tokens"),
        ("tokens", {"context": 0}, "at least 1"),
        ("tokens", {"dtype": "float16"}, "must be of integers"),
        ("tokens/notes.txt", {"dtype": "uint32"}, "do not fit its type"),
    ],
)
def test_files_that_do_not_fit_are_refused(place, options, said):
    with pytest.raises(BadInput, match=said):
        regrow.TokenFiles(place, **{"context": 3, **options})


def test_remote_blocks_are_fetched_once_for_the_node_also_through_an_outage(aws, bucket):
    outage = aws.fail("GetObject", "SlowDown", 503, times=3)
    assert samples(regrow.TokenFiles(bucket, context=3)) == WINDOWS
    fetched = len(aws.made("GetObject"))
    assert samples(regrow.TokenFiles(bucket, context=3)) == WINDOWS
    assert (outage.hits, len(aws.made("GetObject"))) == (3, fetched)


def test_a_remote_file_that_changes_is_never_mixed_with_its_old_blocks(aws, bucket):
    files = regrow.TokenFiles(f"{bucket}/a.bin", context=3)
    files[0]
    aws.write("regrow/tokens/a.bin", np.ones(8, dtype="uint16").tobytes())
    with pytest.raises(BadInput, match="was changed"):
        files[1]
    assert samples(regrow.TokenFiles(f"{bucket}/a.bin", context=3))[0] == ([1] * 3, [1] * 3)
