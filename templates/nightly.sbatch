#!/usr/bin/env bash
# Runs a suite on the allocation, and gates it against the nights before. Submit it from a folder that all nodes
# share, with isograd on PATH:  sbatch nightly.sbatch [SUITE]
#SBATCH --job-name=isograd
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
# isograd finishes its report when it is told that the time is nearly up.
#SBATCH --signal=B:TERM@60
set -u

tonight=nights/$(date +%Y%m%d-%H%M%S)

# Not under srun: isograd starts the ranks on the nodes itself.
isograd run "${1:-nightly}" --out "$tonight" &
trap 'kill $!; wait $!; exit' TERM
wait $!
status=$?

if ((status != 2)) && (($(find nights -maxdepth 2 -name report.json | wc -l) > 1)); then
  isograd compare nights "$tonight" --gate --out "$tonight" || status=$?
fi
exit "$status"
