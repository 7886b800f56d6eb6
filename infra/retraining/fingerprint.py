"""One checksum for a dataset or a job's code, which changes when its files do."""

import contextlib
import hashlib
import json
from pathlib import Path

from regrow.core.common.errors import BadInput
from regrow.core.common.fields import is_s3
from regrow.core.config.spec import JobSpec
from regrow.infra.state.home import home, make_folder, replace_file
from regrow.infra.state.sources import Sources, name_of
from regrow.infra.storage.object_store import FolderObjectStore, ObjectInfo, file_info
from regrow.infra.system.atomic import sha256_of

_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")


def fingerprint(place: str, spec: JobSpec) -> str:
    """Return a checksum of the data in a file, a folder or an S3 prefix."""
    files = _in_s3(place, spec) if is_s3(place) else _on_disk(Path(place))
    if not files:
        raise BadInput(f"retrain.data: {place} does not exist, or holds no file. Check the path.")
    return hashlib.sha256(json.dumps(sorted(files.items())).encode()).hexdigest()


def code_fingerprint(spec: JobSpec) -> str:
    """Return a checksum of the script, its own modules and the settings files that it is given."""
    sources = Sources(spec)
    files = {path: hashlib.sha256(content).hexdigest() for path, content in sources.used.items()}
    for word in spec.command:
        with contextlib.suppress(OSError):
            if (path := Path(spec.workdir, word.rpartition("=")[2])).suffix in _SETTINGS:
                files[path] = sha256_of(path)
    named = sorted((name_of(path, spec.workdir), digest) for path, digest in files.items())
    return hashlib.sha256(json.dumps(named).encode()).hexdigest()


def _in_s3(url: str, spec: JobSpec) -> dict[str, str]:
    """Return each object's size and ETag, so that nothing is downloaded."""
    from regrow.infra.storage.s3 import S3ObjectStore
    from regrow.infra.system.aws_account import AwsAccount

    prefix = S3ObjectStore(AwsAccount(spec), url)
    with prefix.as_bad_input("retrain.data"):
        single = prefix.entry()
        entries = {"": single} if single else _visible(prefix.entries())
    return {name: f"{one.size} {one.tag}" for name, one in entries.items()}


def _on_disk(root: Path) -> dict[str, str]:
    """Return each file's checksum. A file is read again only if its size or times have changed."""
    store = FolderObjectStore(root)
    folder = make_folder(home() / "fingerprints", "REGROW_HOME")
    cache = folder / hashlib.sha256(bytes(root)).hexdigest()[:20]
    known, now = {}, {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    with store.as_bad_input("retrain.data"):
        single = file_info(root)
        for name, entry in ({"": single} if single else _visible(store.entries())).items():
            tag, digest = known.get(name, (None, None))
            now[name] = entry.tag, digest if tag == entry.tag else sha256_of(root / name)
    replace_file(cache, json.dumps(now))
    return {name: digest for name, (_, digest) in now.items()}


def _visible(entries: dict[str, ObjectInfo]) -> dict[str, ObjectInfo]:
    """Leave out the hidden files that editors, sync tools and libraries keep beside the data."""
    return {name: one for name, one in entries.items() if "/." not in f"/{name}"}
