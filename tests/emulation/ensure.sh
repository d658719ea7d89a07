#!/bin/bash
# Sees to what run.py needs, on Debian: `ensure.sh simde`, or `ensure.sh arm`, which leaves .tools/arm64/python.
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
cmp -s constraints.txt "$root/constraints.txt" && exit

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

cat >"$root/python" <<'END'
#!/bin/sh
root="$(dirname "$0")"
unset PYTHONDONTWRITEBYTECODE
PYTHONPATH="$PYTHONPATH:$root/wheels" exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" "$@"
END
chmod +x "$root/python"
version="$(readlink "$root/usr/bin/python3")"
.venv/bin/uv pip install --quiet --python .venv/bin/python --target "$root/wheels" --only-binary :all: \
    --python-platform aarch64-manylinux_2_34 --python-version "${version#python}" --constraint constraints.txt \
    --requirements comps/common/requirements.txt cffi ml-dtypes numpy pytest pytest-timeout
cp constraints.txt "$root"
