# Sourced by the scripts beside it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
work=$root/.ci/work
mkdir -p "$work"

# Enters a copy of the sources that has nothing built.
fresh_copy() {
    rm -rf "${work:?}/$1" && mkdir "$work/$1"
    (cd "$root" && git ls-files -co --exclude-standard -z | xargs -0 cp --parents -t "$work/$1")
    cd "$work/$1"
}

build_here() {
    python setup.py build_ext --inplace >build.log 2>&1 || { tail -n 40 build.log; return 1; }
}

best_isa=$(python -c "import moe_cpu; print(moe_cpu.available_isas()[0])")
python -m tests.fingerprint "$best_isa" >"$work/native.txt"

# same_bits LABEL COMMAND...
same_bits() {
    "${@:2}" | diff "$work/native.txt" -
    echo "$1: the same $(wc -l <"$work/native.txt") hashes as $best_isa here"
}
