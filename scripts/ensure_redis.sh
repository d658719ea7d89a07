#!/bin/sh
# Installs a Redis server if there is none on PATH and that needs no password.
set -eu

if command -v redis-server >/dev/null || command -v valkey-server >/dev/null; then
    exit 0
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root="sudo -n"
if command -v apt-get >/dev/null && $as_root true 2>/dev/null; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes redis-server
elif command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/redis" --channel conda-forge redis-server
    ln -sf ../redis/bin/redis-server .venv/bin/redis-server
elif command -v brew >/dev/null; then
    brew install redis
else
    echo "No Redis server on PATH. The tests need one: install redis-server or valkey-server." >&2
    exit 1
fi
