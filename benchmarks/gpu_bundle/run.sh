#!/bin/sh
# Checks and times pharia-local with this machine's Python and torch. It needs no network.
#
#   ./run.sh [STEP...]    check, models, speed, engine, overhead; by default all
#
# PYTHON names the interpreter. CHECK_FLAGS, SPEED_FLAGS, ENGINE_FLAGS and OVERHEAD_FLAGS go to
# those steps.
set -u
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3} wanted=$(cat python-version) model=$(cat model) failed=0
fits="'%d.%d' % sys.version_info[:2] == '$wanted' and importlib.util.find_spec('torch')"
if ! "$python" -c "import importlib.util, sys; sys.exit(not ($fits))"; then
    echo "This bundle needs Python $wanted with torch. Name it in PYTHON, or make the bundle" \
        "again with: make gpu-bundle GPU_PYTHON=<this machine's version>" >&2
    exit 2
fi
export PYTHONPATH="$PWD/site" HF_HUB_CACHE="$PWD/hub" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
mkdir -p results
[ $# -gt 0 ] || set -- check models speed engine overhead
for step; do
    case $step in
        check) command="pharia_host.cli check ${CHECK_FLAGS:-}" ;;
        models) command="pharia_host.cli check --model default=$model" ;;
        speed) command="benchmarks.engine.versus_generate --random qwen3-1.7b --requests 1 256
            --prompt 512 --reply 256 --mixed --dtypes bfloat16 --rounds 1 ${SPEED_FLAGS:-}" ;;
        engine) command="benchmarks.engine --model $model --out results/engine ${ENGINE_FLAGS:-}" ;;
        overhead) command="benchmarks.overhead --skill extract.wasm ${OVERHEAD_FLAGS:-}" ;;
        *) echo "There is no step '$step'. Use check, models, speed, engine or overhead." >&2
            exit 2 ;;
    esac
    echo "$step: writing results/$step.txt"
    # shellcheck disable=SC2086
    "$python" -m $command > "results/$step.txt" 2>&1 || { echo "$step: FAILED"; failed=1; }
    tail -n 40 "results/$step.txt"
done
exit $failed
