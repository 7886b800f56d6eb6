#!/bin/sh
# `rehearse.sh VENV KIT ARGS`: the kit's command on CPUs, installed afresh, with only loopback.
set -eu

PATH="$(realpath "$1")/bin:$PATH"
kit=$2
shift 2
unset PYTHONPATH
for package in pydantic prefect boto3 regrow; do
    if python3 -P -c "import $package" 2>/dev/null; then
        echo "This environment has $package, so it would not show that the kit is whole." >&2
        exit 2
    fi
done

XDG_CACHE_HOME=$(mktemp -d)
export XDG_CACHE_HOME
trap 'rm -rf "$XDG_CACHE_HOME"' EXIT
as_root=--map-root-user
[ "$(id -u)" != 0 ] || as_root=
unshare --net $as_root sh -c 'ip link set lo up && exec "$@"' sh "$kit/run" --cpu "$@"
