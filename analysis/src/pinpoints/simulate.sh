#!/bin/sh
# Simulates the regions of this directory in ChampSim, side by side.
#
#     ./simulate.sh [CHAMPSIM [JOBS]]
#     pinball combine .
#
# Each region's output is kept as results/ID.txt, and a second run does only those that are missing.
# The results of another build of ChampSim are first moved to results.1, results.2 and so on.
set -eu
umask 077

simulator=$(command -v "${1:-champsim}") && [ -f "$simulator" ] && [ -x "$simulator" ] || {
    echo "simulate.sh: cannot run ${1:-champsim}; give the path of ChampSim's executable" >&2
    exit 2
}
case $simulator in /*) ;; *) simulator=$PWD/$simulator ;; esac
jobs=${2:-$(nproc)}
cd "$(dirname "$0")"

build=$(cksum <"$simulator")
if [ -d results ] && [ "$(cat results/simulator 2>/dev/null)" != "$build" ]; then
    number=1
    while [ -e "results.$number" ]; do number=$((number + 1)); done
    mv results "results.$number"
    echo "simulate.sh: the results of another simulator are now in results.$number" >&2
fi
mkdir -p results
echo "$build" >results/simulator

# Without --simulation-instructions ChampSim stops at the end of a trace. With it, it starts over.
# shellcheck disable=SC2016  # The shell that xargs starts expands it.
one='
name=${2##*/}
result=results/${name%.champsim.xz}
[ ! -e "$result.txt" ] || exit 0
if "$1" --warmup-instructions "$3" "$2" >"$result.unfinished" 2>&1; then
    mv "$result.unfinished" "$result.txt"
else
    echo "simulate.sh: ChampSim failed on $2; its output is in $result.unfinished" >&2
    exit 1
fi'
awk -F, 'NR > 1 { print $1, $3 }' traces.csv |
    xargs -n 2 -P "$jobs" sh -c "$one" sh "$simulator" || exit 1
