#!/bin/sh
# Installs Debian's Slurm and munge for the tests, which start daemons of their own.
# bindfs stands in for NFS.
set -eu
PATH=$PATH:/usr/sbin:/sbin

missing=
for program in slurmctld slurmd sbatch munged bindfs ip nsenter; do
    command -v "$program" >/dev/null || missing="$missing $program"
done
[ -n "$missing" ] || exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Missing:$missing. Installing them takes root and apt, so Slurm's tests are skipped." >&2
    exit 0
fi

# Debian starts a package's services as it is installed, unless this file says no.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ]; then
    trap 'rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
fi
services=
command -v slurmctld >/dev/null || services="$services slurmctld"
command -v slurmd >/dev/null || services="$services slurmd"
command -v munged >/dev/null || services="$services munge"

export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
    slurm-wlm munge bindfs iproute2 util-linux >/dev/null
# Nor at the next boot.
if [ -n "$services" ] && command -v systemctl >/dev/null; then
    # shellcheck disable=SC2086
    systemctl disable $services 2>/dev/null || true
fi
