#!/bin/sh
# Sees to the tools of tests and benchmarks: `ensure_tool.sh helm compose kubernetes`. One that PATH lacks is installed
# from conda-forge into .tools/. Either way its programs are then in .tools/bin.
set -euf
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools/bin"

usable() {
    case "$1" in
    "") return 1 ;;
    */docker-compose) "$1" version --short 2>/dev/null | grep -qv '^1\.' ;; # Compose 1 is too old
    *) [ -x "$1" ] ;;
    esac
}

ensure() { # FOLDER "PACKAGES" PROGRAM...
    prefix="$tools/$1" packages="$2"
    shift 2
    for program; do
        usable "$tools/bin/$program" && continue
        found="$(command -v "$program" || true)"
        if ! usable "$found"; then
            found="$prefix/bin/$program"
            usable "$found" || install
        fi
        ln -sf "$found" "$tools/bin/$program"
    done
}

install() {
    conda="$(command -v micromamba || command -v mamba || command -v conda)" || {
        echo "No usable $program on PATH. Install it, or micromamba, with which this script does." >&2
        exit 1
    }
    rm -rf "$prefix"
    # shellcheck disable=SC2086
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge $packages >&2
    usable "$found" || { echo "conda-forge's $packages has no usable $program." >&2; exit 1; }
}

for name; do
    case "$name" in
    helm) ensure helm kubernetes-helm helm ;;
    compose) ensure compose docker-compose docker-compose ;;
    ollama) ensure ollama "ollama=*=cpu*" ollama ;;
    kubernetes) ensure kubernetes "kubernetes-server etcd" kube-apiserver kube-controller-manager kube-scheduler etcd ;;
    *) echo "Unknown tool $name; there are helm, compose, kubernetes and ollama." >&2; exit 2 ;;
    esac
done
