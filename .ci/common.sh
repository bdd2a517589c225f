# Sourced by the scripts beside it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
work=$root/.ci/work
best_isa=${BEST_ISA:-$(python -c "import moe_cpu; print(moe_cpu.available_isas()[0])")}

# The scripts run while pip installs into the main environment, so they have one of their own.
if [ ! -d "$work/env" ]; then
    python -m venv "$work/env"
    "$work/env/bin/pip" install -q numpy gguf tqdm cython setuptools pytest build
fi
source "$work/env/bin/activate"

# Enters a copy of the sources. It reuses the main build's modules where their flags are the same.
fresh_copy() {
    rm -rf "${work:?}/$1" && mkdir -p "$work/$1/build"
    (cd "$root" && git ls-files -co --exclude-standard -z | xargs -0 cp --parents -t "$work/$1")
    cp -r "$root/build/modules" "$work/$1/build"
    cd "$work/$1"
}

build_here() {
    python setup.py build_ext --inplace >build.log 2>&1 || { tail -n 40 build.log; return 1; }
}

# same_bits ISA COMMAND...: the command, tests.fingerprint, chooses that ISA and prints pinned hashes.
same_bits() {
    "${@:2}" >hashes.txt 2>hashes.log || { cat hashes.log; return 1; }
    grep -qx "isa $1" hashes.log && [ -s hashes.txt ] || { cat hashes.log; return 1; }
    if grep -vxFf tests/fingerprint.txt hashes.txt; then return 1; fi
    echo "$1: $(wc -l <hashes.txt) pinned hashes (at $SECONDS s)"
}
