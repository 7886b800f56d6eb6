"""The shell scripts with which an AWS machine starts: EC2's user data, and HyperPod's lifecycle.

Neither holds a secret. REGROW_NODE_ROOT goes before every absolute path, so that a script can be
tried on a machine that it must not change.
"""

import base64
import gzip
import json
from pathlib import Path
from shlex import quote

from regrow.core.common.errors import BadInput
from regrow.core.config.spec import JobSpec
from regrow.infra.providers.aws.staging import AwsStaging
from regrow.infra.system import files

_MAX_USER_DATA = 16 * 2**10
_BOOTSTRAP = Path(__file__).with_name("bootstrap.py")


def user_data(spec: JobSpec, staging: AwsStaging, node_config: str, lifecycle: bytes) -> str:
    """Build the script with which an EC2 instance runs the user's script and then the bootstrap."""
    seconds = round(spec.recovery.join_timeout) or 1
    config = {"bucket": staging.bucket, "seconds": seconds, "ticket": staging.key_of(node_config)}
    script = f"""\
#!/bin/bash
root="${{REGROW_NODE_ROOT:-}}"
base="$root"/opt/regrow/{quote(node_config.rpartition("/")[2])}
mkdir -p "$base"
exec 3>&1 >>"$base/boot.log" 2>&1
# However this ends, the machine goes off, which terminates it. SIGTERM means a reboot.
trap 'tail -n 40 "$base/boot.log" >&3; [ ! -d "$root/var/lib/cloud" ] || shutdown -h now' EXIT
trap 'trap - EXIT; exit' TERM
again="$root/var/lib/cloud/scripts/per-boot"
[ ! -d "$again" ] || [ -e "$again/regrow" ] || install -m 700 "$0" "$again/regrow"
{_environment(staging)}
failure=
if [ ! -e "$base/lifecycle" ]; then
  base64 -d <<<{_packed(lifecycle)} | gunzip >"$base/lifecycle"
  chmod 700 "$base/lifecycle"
  (cd "$base" && timeout -k 10 {seconds} ./lifecycle </dev/null 3>&-) ||
    failure="provider.lifecycle_script exited with code $?: $(tail -n 1 "$base/boot.log")"
fi
{_bootstrap(spec)}
"$python" -u "$base/bootstrap.py" "$base" {quote(json.dumps(config))} "$failure" 3>&-
"""
    if (excess := len(script.encode()) - _MAX_USER_DATA) > 0:
        raise BadInput(
            f"provider.lifecycle_script is too long: compressed, it is {excess} bytes over what "
            "EC2's user data can hold. Have a short script download the rest."
        )
    return script


def lifecycle_script(spec: JobSpec, staging: AwsStaging, cluster: str, first: str | None) -> str:
    """Build the script that installs the bootstrap as a service on a HyperPod machine.

    `first` is the cluster's own script, which lies beside this one and runs before it.
    """
    config = {
        "bucket": staging.bucket,
        "seconds": round(spec.recovery.join_timeout) or 1,
        "tickets": staging.key_of(staging.cluster_configs(cluster)),
        "ready": staging.ready_key(cluster),
    }
    own = f'(cd "$(dirname "$0")" && bash {quote(f"./{first}")})\n' if first else ""
    return f"""\
#!/bin/bash
# Starts a service on this HyperPod node that runs Regrow's agent whenever a job asks for the node.
set -e
{own}root="${{REGROW_NODE_ROOT:-}}"
base="$root/opt/regrow"
mkdir -p "$base"
cat >"$base/service" <<'REGROW_SERVICE'
#!/bin/bash
root="${{REGROW_NODE_ROOT:-}}"
base="$root/opt/regrow"
exec >>"$base/boot.log" 2>&1
{_environment(staging)}
{_bootstrap(spec)}
instance=$(tr -d ' \\n' <"$root/sys/devices/virtual/dmi/id/board_asset_tag")
exec "$python" -u "$base/bootstrap.py" "$base" {quote(json.dumps(config))} "" "$instance"
REGROW_SERVICE
chmod 700 "$base/service"
cat >"$root/etc/systemd/system/regrow.service" <<REGROW_UNIT
[Unit]
Wants=network-online.target
After=network-online.target
[Service]
ExecStart=$base/service
Restart=always
RestartSec=10
TasksMax=infinity
OOMPolicy=continue
[Install]
WantedBy=multi-user.target
REGROW_UNIT
systemctl daemon-reload
systemctl enable --now --no-block regrow.service
"""


def _environment(staging: AwsStaging) -> str:
    region = staging.account.session.region_name
    variables = {"AWS_DEFAULT_REGION": region, "AWS_REGION": region, **staging.account.endpoints}
    exports = " ".join(quote(f"{name}={value}") for name, value in variables.items())
    # EFA pins memory, and a large job opens a socket to every peer.
    limits = "ulimit -l unlimited 2>/dev/null; ulimit -n 131072 2>/dev/null"
    return f'export HOME="${{HOME:-/root}}" {exports}\n{limits}'


def _bootstrap(spec: JobSpec) -> str:
    """With the wrong `python`, another still gets far enough to say so."""
    return (
        f'base64 -d <<<{_packed(_BOOTSTRAP.read_bytes())} | gunzip >"$base/bootstrap.py"\n'
        f"python=$(command -v -- {quote(spec.python)} || command -v python3)"
    )


def _packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, mtime=0)).decode()


def read_lifecycle(path: str | None) -> bytes:
    """Read the user's lifecycle script in a form that runs, even if it was saved on Windows."""
    text = files.read_text(Path(path), "provider.lifecycle_script").encode() if path else b""
    return text if text.startswith(b"#!") else b"#!/bin/bash\n" + text
