"""The credentials, region and clients with which a job reaches AWS, and what their errors mean."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions as boto
from botocore.config import Config
from s3transfer.exceptions import S3DownloadFailedError

from regrow.core.common.errors import BadInput
from regrow.core.common.text import one_line
from regrow.core.config.spec import JobSpec

ERRORS = (boto.BotoCoreError, boto.ClientError, Boto3Error, S3DownloadFailedError)
Json = dict[str, Any]

_ATTEMPTS = 5
_PASSING = {
    *("Throttling", "ThrottlingException", "RequestLimitExceeded", "SlowDown", "RequestTimeout"),
    *("TooManyUpdates", "ConditionalRequestConflict", "ConflictException", "OperationAborted"),
}
_BAD_CREDENTIALS = {
    *("AuthFailure", "InvalidAccessKeyId", "InvalidClientTokenId", "SignatureDoesNotMatch"),
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired", "UnrecognizedClientException"),
}
_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403"}


class AwsAccount:
    """A job's boto3 session and clients.

    Settings come from the provider's keys, then the job's `env`, then the environment.
    """

    def __init__(self, spec: JobSpec | None) -> None:
        profile, region = spec.provider.aws_login if spec else (None, None)
        env = spec.env if spec else {}
        variables = {**os.environ, **env}
        # Naming the environment's own profile would put it above the environment's keys.
        self._profile = profile or env.get("AWS_PROFILE")
        # botocore itself does not read AWS_REGION, which the AWS command line prefers.
        regions = [region, *map(variables.get, ["AWS_REGION", "AWS_DEFAULT_REGION"])]
        self._region = next(filter(None, regions), None)
        self.endpoints = {k: v for k, v in variables.items() if k.startswith("AWS_ENDPOINT_URL")}
        self._session: Any = None
        self._clients: dict[str, Any] = {}
        self._lock = threading.RLock()

    @property
    def session(self) -> Any:
        with self._lock:
            if self._session is None:
                self._session = boto3.Session(profile_name=self._profile, region_name=self._region)
            return self._session

    def client(self, service: str) -> Any:
        """Return the shared client of a service."""
        with self._lock:  # a client may be shared among threads, but a session may not
            if service not in self._clients:
                attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"max_attempts": _ATTEMPTS}
                config = Config(
                    connect_timeout=5, read_timeout=30, retries={"mode": "standard", **attempts}
                )
                names = [f"AWS_ENDPOINT_URL_{service.upper()}", "AWS_ENDPOINT_URL"]
                endpoint = next(filter(None, map(self.endpoints.get, names)), None)
                self._clients[service] = self.session.client(
                    service, endpoint_url=endpoint, config=config
                )
            return self._clients[service]

    def pages(self, service: str, operation: str, key: str, **request: Any) -> Iterator[Json]:
        """Yield the items under `key` of every page of a paginated operation."""
        for page in self.client(service).get_paginator(operation).paginate(**request):
            yield from page.get(key, [])


def _root(error: BaseException) -> BaseException:
    """boto3's transfers wrap the error that stopped them."""
    inner = getattr(error, "last_exception", None) or error.__context__
    return inner if isinstance(error, Boto3Error) and inner else error


def code_of(error: BaseException) -> str:
    """Return AWS's error code, or an empty string if AWS did not answer."""
    error = _root(error)
    return str(error.response["Error"].get("Code")) if isinstance(error, boto.ClientError) else ""


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later, with nothing changed by the user."""
    error = _root(error)
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or code_of(error) in _PASSING
    if isinstance(error, S3DownloadFailedError):  # the object changed while it was read
        return True
    network = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    return isinstance(
        error, (*network, boto.CredentialRetrievalError, ConnectionError, TimeoutError)
    )


def describe(error: BaseException) -> str:
    """Describe an AWS error in one line."""
    error = _root(error)
    if isinstance(error, boto.ClientError):
        message = error.response["Error"].get("Message") or "no message"
        return one_line(f"{error.operation_name} failed with {code_of(error)}: {message}", 400)
    return one_line(str(error), 400)


def _advice(error: BaseException) -> str:
    code = code_of(error)
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        return "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    if isinstance(error, boto.ProfileNotFound):
        return "Name one that `aws configure list-profiles` shows."
    if isinstance(error, boto.NoRegionError):
        return "Set `provider.region` or AWS_REGION."
    if code in _BAD_CREDENTIALS or isinstance(error, boto.SSOError | boto.TokenRetrievalError):
        return "Renew the credentials, for instance with `aws sso login`."
    if code in _DENIED:
        return "Grant that right. `regrow stack` writes a template with all that Regrow needs."
    if code == "NoSuchBucket":
        return "Create the bucket, or correct its name."
    if is_transient(error):
        return "Check the network and AWS_ENDPOINT_URL, or try again later."
    return "Check the value, and that it is in this account and region."


@contextmanager
def as_bad_input(setting: str) -> Iterator[None]:
    """Turn an AWS error before a job starts into advice. `setting` names the key and its value."""
    try:
        yield
    except ERRORS as error:
        raise BadInput(f"{setting}: {describe(error).rstrip('.')}. {_advice(error)}") from None
    except ValueError as error:
        if not str(error).startswith("Invalid endpoint"):
            raise
        raise BadInput(f"{error}. Set AWS_ENDPOINT_URL to a URL, or unset it.") from None
