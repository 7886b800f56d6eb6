"""The object store for an S3 prefix."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from regrow.core.common.fields import split_s3
from regrow.infra.storage.object_store import ObjectInfo
from regrow.infra.system.aws_account import AwsAccount, as_bad_input, code_of

T = TypeVar("T")

_MAX_DELETES = 1000
_PART_BYTES = 16 * 2**20
# Parts are read from the file as they are sent, so memory does not grow with its size.
_TRANSFER = TransferConfig(
    multipart_threshold=_PART_BYTES,
    multipart_chunksize=_PART_BYTES,
    max_concurrency=8,
    preferred_transfer_client="classic",
)


def batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    """Splits `items` into lists of at most `size`, for calls that limit their arguments."""
    return (list(items[start : start + size]) for start in range(0, len(items), size))


class S3ObjectStore:
    """An `ObjectStore` under an S3 prefix. `store / name` is the store for a subfolder."""

    def __init__(self, account: AwsAccount, url: str) -> None:
        self.location = url.rstrip("/")
        self._account = account
        self._bucket, self._path = split_s3(url)

    def __truediv__(self, name: str) -> "S3ObjectStore":
        return S3ObjectStore(self._account, f"{self.location}/{name}")

    def read(self, name: str) -> tuple[bytes, str] | None:
        try:
            found = self._s3.get_object(**self._at(name))
        except ClientError as error:
            if code_of(error) == "NoSuchKey":
                return None
            raise
        return found["Body"].read(), found["ETag"]

    def sha256(self, name: str) -> str:
        """Returns an object's checksum.

        It is streamed, as it may be larger than memory and disk.
        """
        digest = hashlib.sha256()
        for chunk in self._s3.get_object(**self._at(name))["Body"].iter_chunks(_PART_BYTES):
            digest.update(chunk)
        return digest.hexdigest()

    def write(self, name: str, data: bytes) -> None:
        self._s3.put_object(**self._at(name), Body=data)

    def swap(self, name: str, data: bytes, tag: str | None) -> bool:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            self._s3.put_object(**self._at(name), Body=data, **condition)
        except ClientError as error:
            if code_of(error) not in ("PreconditionFailed", "NoSuchKey"):
                raise
            # If a reply was lost, botocore's second try has run into our own first.
            found = self.read(name)
            return found is not None and found[0] == data
        return True

    def try_writing(self) -> None:
        """Writes and deletes an empty object, to show that the credentials may."""
        name = f".probe-{uuid.uuid4().hex}"
        self.write(name, b"")
        self.delete([name])

    def upload(self, name: str, source: Path) -> None:
        self._s3.upload_file(str(source), **self._at(name), Config=_TRANSFER)

    def copy(self, name: str, source: "S3ObjectStore") -> None:
        """Copies the object of this name from another prefix, within S3."""
        self._s3.copy_object(**self._at(name), CopySource=source._at(name))

    def download(self, name: str, target: Path) -> None:
        """Downloads one object. The file appears atomically."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self._s3.download_file(**self._at(name), Filename=str(target), Config=_TRANSFER)

    def download_all(self, folder: Path) -> None:
        for name in filter(is_inside, self.entries()):
            self.download(name, folder / name)

    def entries(self, under: str = "") -> dict[str, ObjectInfo]:
        root = self._key("")
        return {
            one["Key"].removeprefix(root): _entry(one)
            for one in self._pages("list_objects_v2", "Contents", under)
            if not one["Key"].endswith("/")  # the console's stand-in for a folder
        }

    def entry(self) -> ObjectInfo | None:
        """Describes the object that has the prefix's own name, if there is one."""
        found = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._path, MaxKeys=1)
        for one in found.get("Contents", []):
            if one["Key"] == self._path:
                return _entry(one)
        return None

    def delete(self, names: Iterable[str]) -> None:
        """Deletes these objects, and raises if any is refused."""
        for batch in batches(sorted(names), _MAX_DELETES):
            objects = [{"Key": self._key(name)} for name in batch]
            reply = self._s3.delete_objects(Bucket=self._bucket, Delete={"Objects": objects})
            for failure in reply.get("Errors", []):  # they come in a reply that says 200
                raise ClientError({"Error": failure}, "DeleteObjects")

    def unfinished(self, under: str) -> list[tuple[str, str]]:
        """Lists multipart uploads that were cut short, which are billed but are no objects."""
        uploads = self._pages("list_multipart_uploads", "Uploads", under)
        return [(one["Key"].removeprefix(self._key("")), one["UploadId"]) for one in uploads]

    def abort(self, name: str, upload_id: str) -> None:
        """Discards an unfinished multipart upload."""
        self._s3.abort_multipart_upload(**self._at(name), UploadId=upload_id)

    def as_bad_input(self, key: str) -> AbstractContextManager[None]:
        return as_bad_input(f"{key} is {self.location}")

    @property
    def _s3(self) -> Any:
        return self._account.client("s3")

    def _key(self, name: str) -> str:
        return f"{self._path}/{name}" if self._path else name

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._key(name)}

    def _pages(self, operation: str, key: str, under: str) -> Iterator[dict[str, Any]]:
        prefix = self._key(under and f"{under}/")
        return self._account.pages("s3", operation, key, Bucket=self._bucket, Prefix=prefix)


def _entry(listed: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(listed["Size"], listed["LastModified"].timestamp(), listed["ETag"])


def is_inside(name: str) -> bool:
    """Whether a key, which may be any text, stays inside the folder that it is copied to."""
    return not {"", ".", ".."}.intersection(name.split("/"))
