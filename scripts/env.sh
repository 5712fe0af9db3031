#!/usr/bin/env bash
# Builds .venv/. `base` is all that the demo needs; `extras` adds 21cmFAST, Horovod, the telescopes and the test tools.
set -euo pipefail
cd "$(dirname "$0")/.."
PREFIX=$PWD/.venv
PYTHON_VERSION=$(<.python-version)
TORCH_VERSION=2.16.0
CONDA=$(command -v micromamba mamba conda | head -n 1 || true)

if [ -d .venv/conda-meta ]; then
    ROUTE=conda
elif [ -f .venv/pyvenv.cfg ] || [ -z "${ROUTE:-$CONDA}" ]; then
    ROUTE=venv
fi
ROUTE=${ROUTE:-conda}
if [ -z "${TORCH:-}" ]; then
    if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then TORCH=cuda; else TORCH=cpu; fi
fi

fail() { echo "make env: $*" >&2; exit 2; }
case $ROUTE in conda | venv) ;; *) fail "ROUTE=$ROUTE; allowed: conda, venv" ;; esac
case $TORCH in cpu | cuda) ;; *) fail "TORCH=$TORCH; allowed: cpu, cuda" ;; esac
[ "$ROUTE" = venv ] || [ -n "$CONDA" ] || fail "the conda route needs micromamba, mamba or conda on PATH"

install() { "$PREFIX/bin/python" -m pip install --quiet "$@"; }
has() { "$PREFIX/bin/python" -c "$1" 2>/dev/null; }
from_conda_forge() { "$CONDA" "$1" --yes --quiet --prefix "$PREFIX" --override-channels -c conda-forge "${@:2}"; }

# Each argument is "what it is|Debian's package|a command that succeeds if it is there".
require() {
    local names=() packages=() name package probe
    for entry in "$@"; do
        IFS='|' read -r name package probe <<<"$entry"
        if ! bash -c "$probe" >/dev/null 2>&1; then names+=("$name,") && packages+=("$package"); fi
    done
    [ ${#packages[@]} -gt 0 ] || return 0
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        fail "missing: ${names[*]} so load their modules or install them (on Debian: ${packages[*]})"
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
}

header() { echo "${CC:-cc} -E -include $1 - </dev/null"; }

conda_base() {
    [ -d .venv/conda-meta ] || from_conda_forge create "python=$PYTHON_VERSION" pip openmpi mpi4py 'hdf5=1.14=mpi_openmpi*' \
        gsl fftw c-compiler cxx-compiler 'cmake<4' make pkg-config
    HDF5_DIR=$PREFIX "$CONDA" run --prefix "$PREFIX" bash scripts/env.sh h5py
}

venv_base() {
    local python=${PYTHON:-python$PYTHON_VERSION}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 14))' || fail "needs Python 3.14 or later; set PYTHON"
    require \
        "a C++ compiler|g++|command -v ${CXX:-g++}" \
        "pkg-config|pkg-config|command -v pkg-config" \
        "Python's venv|python3-venv|$python -c 'import ensurepip'" \
        "Python's headers|python3-dev|ls \$($python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))')/Python.h" \
        "mpirun|openmpi-bin|command -v mpirun" \
        "MPI's compiler|libopenmpi-dev|mpicc -E -include mpi.h - </dev/null" \
        "parallel HDF5|libhdf5-openmpi-dev|[ -n \"${HDF5_DIR:-}\" ] || command -v h5pcc"
    [ -f .venv/pyvenv.cfg ] || "$python" -m venv .venv
    parallel_h5py
}

parallel_h5py() {
    has 'import mpi4py; mpi4py.rc.initialize = False; import h5py; assert h5py.get_config().mpi' && return
    install mpi4py numpy cython pkgconfig setuptools wheel
    if [ -z "${HDF5_DIR:-}" ] && pkg-config --exists hdf5-openmpi; then
        export HDF5_PKGCONFIG_NAME=hdf5-openmpi
    else
        export HDF5_DIR=${HDF5_DIR:-$(dirname "$(dirname "$(command -v h5pcc)")")}
    fi
    CC=mpicc HDF5_MPI=ON CFLAGS="-O1 -g0" \
        install --force-reinstall --no-cache-dir --no-deps --no-build-isolation --no-binary=h5py h5py==3.16.0
}

install_torch() {
    has 'import torch' && return
    if [ "$TORCH" = cpu ]; then
        install --retries 1 --extra-index-url https://download.pytorch.org/whl/cpu "torch==$TORCH_VERSION+cpu" 2>/dev/null &&
            return
        echo "make env: torch's own index is out of reach, so this takes PyPI's CUDA build, which also runs on a CPU"
    fi
    install --no-cache-dir "torch==$TORCH_VERSION"
}

compile_extras() {
    install --editable '.[21cmfast,telescope,docs,test]' cffi setuptools wheel
    has 'import importlib.metadata as m; m.version("horovod")' && return
    # Horovod 0.28.1 asks for C++14, and torch needs a later one; the last -std wins.
    printf '#!/bin/sh\nexec %s "$@" -std=c++20 -g0 -include string -include cstdint -Wno-template-body\n' \
        "${CXX:-g++}" >.venv/horovod-c++
    chmod +x .venv/horovod-c++
    if [ "$TORCH" = cpu ]; then
        # Beside a CUDA build of torch, Horovod would need CUDA's whole toolkit, and it has no switch against that.
        cat >.venv/horovod-cmake <<'SCRIPT'
#!/bin/sh
finder=$1/cmake/Modules/FindPytorch.cmake
[ ! -f "$finder" ] || sed -i 's/torch.version.cuda is not None/False/' "$finder"
exec cmake "$@"
SCRIPT
        chmod +x .venv/horovod-cmake
        export HOROVOD_CMAKE=$PREFIX/horovod-cmake
    fi
    CXX=$PREFIX/horovod-c++ MAKEFLAGS=-j2 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 \
        HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
        install --no-cache-dir --no-build-isolation horovod==0.28.1
}

case ${1:-} in
base)
    echo "make env: the $ROUTE route, with torch for $TORCH"
    "${ROUTE}_base"
    install_torch
    install --editable .
    ;;
extras)
    echo "make env: compiling 21cmFAST and Horovod, which takes several minutes"
    if [ "$ROUTE" = conda ]; then
        "$CONDA" run --prefix "$PREFIX" bash scripts/env.sh compile
    else
        require \
            "CMake|cmake|command -v cmake" \
            "GSL|libgsl-dev|$(header gsl/gsl_rng.h)" \
            "FFTW|libfftw3-dev|$(header fftw3.h)"
        compile_extras
    fi
    ;;
compile) compile_extras ;;
h5py) parallel_h5py ;;
*) fail "usage: scripts/env.sh base|extras" ;;
esac
