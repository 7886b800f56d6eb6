#!/bin/sh
# Installs etcd and Kubernetes' control plane for the tests, unless they are there or on PATH.
set -eu

prefix="${XDG_CACHE_HOME:-$HOME/.cache}/regrow-kubernetes"
missing=
for program in etcd kube-apiserver kube-scheduler kube-controller-manager; do
    [ -x "$prefix/bin/$program" ] || command -v "$program" >/dev/null || missing=$program
done
[ -n "$missing" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "Missing: $missing. Installing it takes micromamba, so Kubernetes' tests are skipped." >&2
    exit 0
fi
action=create
[ ! -d "$prefix/conda-meta" ] || action="install --force-reinstall"
# shellcheck disable=SC2086
micromamba $action --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    'kubernetes-server>=1.31' etcd
