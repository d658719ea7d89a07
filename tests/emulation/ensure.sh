#!/bin/bash
# Sees to what run.py needs, on Debian: `ensure.sh simde`, or `ensure.sh arm`, which leaves an ARM Python in .tools/arm64.
set -euo pipefail
cd "$(dirname "$0")/../.."

install() {
    local as_root=""
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

if [ "$1" = simde ]; then
    [ -d /usr/include/simde ] || install libsimde-dev
    exit
fi

{ command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc; } >/dev/null ||
    install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
root="$PWD/.tools/arm64"
recipe="$(cat tests/emulation/ensure.sh constraints.txt | cksum)"
[ "$(cat "$root/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

# An apt with a state of its own, which only downloads: the system's architectures stay as they are.
rm -rf "$root"
mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -rf "$root/apt"
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# It passes itself off as the interpreter, so that child processes are emulated too.
cat >"$root/usr/bin/python" <<'END'
#!/bin/sh
root="$(dirname "$0")/../.."
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$0" "$root/usr/bin/python3" "$@"
END
chmod +x "$root/usr/bin/python"
python="$(readlink "$root/usr/bin/python3")"
.venv/bin/python -c 'from vlmesh.common.runtimes import RUNTIMES; print(*RUNTIMES, sep="\n")' >"$root/left-out.txt"
cat comps/*/requirements.txt | .venv/bin/uv pip install --quiet --python .venv/bin/python --only-binary :all: \
    --target "$root/usr/lib/python3/dist-packages" --python-platform aarch64-manylinux_2_34 \
    --python-version "${python#python}" --constraint constraints.txt --excludes "$root/left-out.txt" \
    --compile-bytecode --requirements - pytest pytest-timeout
.venv/bin/python -m compileall -qq "$root/usr/lib/$python" || true  # emulated, that would slow every start
echo "$recipe" >"$root/recipe"
