"""Polls the instance metadata for EC2's Spot interruption notices and rebalance recommendations."""

import asyncio
import contextlib
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from datetime import datetime
from http.client import HTTPException

from regrow.core.protocol.messages import PreemptionNotice

_ENDPOINT = "http://169.254.169.254"
_POLL_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0
_TOKEN_SECONDS = 60


async def watch(on_notice: Callable[[PreemptionNotice], None]) -> None:
    """Call back with each new notice. The two variables mean what they do to boto3."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or _ENDPOINT
    last = None
    while True:
        # A service that is busy, or whose answer makes no sense, has given no notice.
        with contextlib.suppress(OSError, HTTPException, ValueError, KeyError, TypeError):
            notice = await asyncio.to_thread(read_notice, endpoint.rstrip("/"))
            if notice and notice != last:
                on_notice(last := notice)
        await asyncio.sleep(_POLL_SECONDS)


def read_notice(endpoint: str) -> PreemptionNotice | None:
    """Return the instance's current notice, if it has one."""
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
    token = {"X-aws-ec2-metadata-token": _request("PUT", f"{endpoint}/latest/api/token", lifetime)}
    if text := _request("GET", f"{endpoint}/latest/meta-data/spot/instance-action", token):
        action = json.loads(text)
        when = datetime.fromisoformat(action["time"])
        detail = f"has a Spot interruption notice ({action['action']} at {when:%H:%M:%S %Z})"
        return PreemptionNotice(detail=detail, deadline=when.timestamp())
    if _request("GET", f"{endpoint}/latest/meta-data/events/recommendations/rebalance", token):
        return PreemptionNotice(detail="has a Spot rebalance recommendation")
    return None


def _request(method: str, url: str, headers: dict[str, str]) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, headers=headers, method=method)
    try:
        with direct.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != 404:
            raise
        return ""
