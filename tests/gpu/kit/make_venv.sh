#!/bin/sh
# Makes a virtual environment of Python 3.12 in the folder $1.
set -eu

prefix="${XDG_CACHE_HOME:-$HOME/.cache}/regrow-python3.12"
# Each is tried, as a version manager's python3.12 can be on PATH and yet not run.
for python in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python3.12 \
    "$prefix/bin/python3.12"; do
    if "$python" -c 'import ensurepip, sqlite3, ssl' 2>/dev/null; then
        exec "$python" -m venv --clear "$1"
    fi
done

if ! command -v micromamba >/dev/null; then
    echo "The GPU kit needs python3.12 with venv, or micromamba to install it." >&2
    exit 2
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.12
exec "$prefix/bin/python3.12" -m venv --clear "$1"
