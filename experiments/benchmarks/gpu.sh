#!/usr/bin/env bash
# Checks and times the package on a GPU host. A part that fails does not stop the later ones.
#
#   bash experiments/benchmarks/gpu.sh [tests] [slow_tests] [step] [fit]    # by default, all
#
# OUTPUT_DIRECTORY receives a log for each part, and the result tables. TEST_WORKERS is the number
# of processes that share the GPU in the tests, and PYTHON is the interpreter.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit
python=${PYTHON:-python3}
output_directory=${OUTPUT_DIRECTORY:-runs/gpu}
export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

run_tests() {
    local workers=${TEST_WORKERS:-12}
    "$python" -m pytest --numprocesses="$workers" --maxprocesses="$workers" -q -rfE --tb=short "$@"
}

run_part() {
    case $1 in
    tests) run_tests ;;
    slow_tests) run_tests -m slow ;;
    step) "$python" -m experiments.benchmarks --parts=accelerator_step --out="$output_directory" ;;
    fit) "$python" -m experiments.benchmarks.commands --parts=paper_command --out="$output_directory" ;;
    *) echo "unknown part $1; choose from tests, slow_tests, step and fit" && return 2 ;;
    esac
}

"$python" -c 'import jax; print("JAX", jax.__version__, jax.devices("gpu")[0].device_kind)' || exit
mkdir -p "$output_directory"
[ $# -gt 0 ] || set -- step fit tests slow_tests
failure_count=0
for part in "$@"; do
    SECONDS=0
    run_part "$part" 2>&1 | tee "$output_directory/$part.log"
    status=$?
    echo "$part: exit status $status after $SECONDS s"
    failure_count=$((failure_count + (status != 0)))
done
exit "$failure_count"
