"""moto's server on loopback, behind a front that adds what moto lacks.

The front records each call, holds it against the stack's IAM policies, and can fail it. It answers
for HyperPod, capacity reservations and status checks, and boots instances as local processes.
"""

import io
import json
import logging
import marshal
import re
import sys
import threading
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import parse_qsl, urlencode

import boto3
from botocore.loaders import JSONFileLoader
from moto.moto_api._internal.models import moto_api_backend
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from mock_aws import policies
from mock_aws.ec2 import Ec2
from mock_aws.hyperpod import HyperPod, Refusal
from mock_aws.machines import Machines
from mock_aws.metadata import Metadata

BUCKET, REGION = policies.BUCKET, "us-east-1"
_MOTO = DomainDispatcherApplication(create_backend_app)
_S3_WORDS = {"GET": "GetObject", "HEAD": "GetObject", "PUT": "PutObject", "POST": "PutObject"}
logging.getLogger("werkzeug").setLevel(logging.ERROR)
_load_model = JSONFileLoader().load_file


@cache
def _packed_model(path):
    """Parsing these took most of a test's time. Each session changes its copy."""
    return marshal.dumps(json.loads(json.dumps(_load_model(path))))


JSONFileLoader.load_file = lambda _, path: marshal.loads(_packed_model(path))


@dataclass
class Call:
    who: str
    service: str
    name: str
    params: dict
    headers: dict = field(default_factory=dict)


@dataclass
class Trouble:
    """Fails the calls that match. With `after`, the call takes effect and its reply is lost."""

    name: str
    code: str
    status: int
    times: float
    when: object
    after: bool
    hits: int = 0

    def end(self):
        self.times = 0


class MockAws:
    def __init__(self, folder):
        self.calls, self.denied, self._troubles = [], [], []
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.metadata = Metadata()
        self.machines = Machines(folder, self.environment("node"), self.metadata.url)
        self.ec2, self.hyperpod = Ec2(self), HyperPod(self)
        self._clients = {}
        self._moto_lock = threading.RLock()  # its back ends are not safe among threads

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.client("s3").create_bucket(Bucket=BUCKET)
        return self

    def __exit__(self, *_):
        self.machines.close()
        self.metadata.close()
        self._server.shutdown()
        self._server.server_close()
        moto_api_backend.reset()
        assert not self.denied, "the stack's policies do not allow these calls"
        assert not self.hyperpod.mistakes

    def environment(self, who):
        keys = {"AWS_ACCESS_KEY_ID": who, "AWS_SECRET_ACCESS_KEY": "mock"}
        return {**keys, "AWS_ENDPOINT_URL": self.url, "AWS_REGION": REGION}

    def client(self, service):
        """The test's own, which may do anything."""
        with self._moto_lock:
            if service not in self._clients:
                session = boto3.Session("admin", "mock", region_name=REGION)
                self._clients[service] = session.client(service, endpoint_url=self.url)
            return self._clients[service]

    def keys(self, prefix=""):
        found = self.client("s3").list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return [one["Key"] for one in found.get("Contents", [])]

    def read(self, key):
        return self.client("s3").get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, data):
        self.client("s3").put_object(Bucket=BUCKET, Key=key, Body=data)

    def made(self, name):
        return [call for call in self.calls if call.name == name]

    def fail(self, name, code, status=400, *, times=float("inf"), when=None, after=False):
        self._troubles.append(Trouble(name, code, status, times, when or (lambda _: True), after))
        return self._troubles[-1]

    def provider(self, kind="ec2", **keys):
        """The keys of a job file, for a job whose nodes use the tests' Python."""
        own = self.ec2.settings() if kind == "ec2" else {}
        provider = {"kind": kind, "bucket": BUCKET, "status_interval": 0.3, **own, **keys}
        provider = {key: value for key, value in provider.items() if value is not None}
        return {"provider": provider, "python": sys.executable}

    def create_stack(self, outputs):
        """A stack named `regrow` that has these outputs, and stands for the real template's."""
        body = {
            "Resources": {"Queue": {"Type": "AWS::SQS::Queue"}},
            "Outputs": {name: {"Value": value} for name, value in outputs.items()},
        }
        stacks = self.client("cloudformation")
        stacks.create_stack(StackName="regrow", TemplateBody=json.dumps(body))

    def _serve(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        call = _parse(request, body)

        def to_moto(params=None):
            data = body if params is None else urlencode(params).encode()
            passed = {**environ, "wsgi.input": io.BytesIO(data), "CONTENT_LENGTH": str(len(data))}
            with self._moto_lock:
                return Response.from_app(_MOTO, passed, buffered=True)

        return self._answer(call, to_moto)(environ, start_response)

    def _answer(self, call, to_moto):
        trouble = None
        if call.who != "admin":
            self.calls.append(call)
            if lacking := policies.lacking(call):
                self.denied.append((call.who, lacking))
                return _error(call, "AccessDenied", 403)
            trouble = next((one for one in self._troubles if _strikes(one, call)), None)
        if trouble:
            trouble.hits += 1
        if trouble and not trouble.after:
            return _error(call, trouble.code, trouble.status)
        try:
            own = {"ec2": self.ec2, "sagemaker": self.hyperpod}.get(call.service)
            response = own.answer(call, to_moto) if own else to_moto()
        except Refusal as refusal:
            return _error(call, str(refusal), 400)
        return _error(call, trouble.code, trouble.status) if trouble else response


def _strikes(trouble, call):
    named = trouble.name in (call.name, call.service)
    return named and trouble.hits < trouble.times and trouble.when(call)


def _parse(request, body):
    who, service = re.search(
        r"Credential=(\w+)/\d+/[\w-]+/(\w+)/", request.headers["Authorization"]
    ).groups()
    service = "cloudwatch" if service == "monitoring" else service  # IAM's name for it
    if target := request.headers.get("X-Amz-Target"):
        return Call(who, service, target.partition(".")[2], json.loads(body))
    if service != "s3":
        params = dict(parse_qsl(body.decode()))
        return Call(who, service, params["Action"], params)
    bucket, _, key = request.path[1:].partition("/")
    params = {**request.args, "Bucket": bucket, "Keys": [key]}
    if "delete" in request.args:
        name, params["Keys"] = "DeleteObject", re.findall("<Key>(.*?)</Key>", body.decode())
    elif not key:
        name = "ListBucketMultipartUploads" if "uploads" in request.args else "ListBucket"
    else:
        name = _S3_WORDS.get(request.method, "AbortMultipartUpload")
    return Call(who, service, name, params, dict(request.headers))


def _error(call, code, status):
    if call.service in ("ssm", "sagemaker", "cloudwatch"):
        return Response(json.dumps({"__type": code, "message": "staged"}), status)
    error = f"<Error><Code>{code}</Code><Message>staged</Message></Error>"
    return Response(
        f"<Response><Errors>{error}</Errors></Response>" if call.service == "ec2" else error, status
    )
