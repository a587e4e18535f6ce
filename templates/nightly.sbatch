#!/usr/bin/env bash
# Runs a suite on the allocation, and gates it against the history in nights/. Submit it from a folder that all nodes
# share, with isograd on PATH:  sbatch nightly.sbatch [SUITE]
# To accept the run as the level, as the first night needs:  ISOGRAD_ACCEPT='the reason' sbatch nightly.sbatch
#SBATCH --job-name=isograd
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
# isograd finishes its report when it is told that the time is nearly up.
#SBATCH --signal=B:TERM@60
set -u

# A job that is requeued gets a folder of its own.
mkdir -p runs
tonight=$(mktemp -d "runs/$(date +%Y%m%d-%H%M%S)-XXXX") || exit 3
chmod --reference=runs "$tonight"

# Not under srun: isograd starts the ranks on the nodes itself.
isograd run "${1:-nightly}" --out "$tonight" &
trap 'kill $!; wait $!; exit' TERM
wait $!
status=$?
[[ -e $tonight/report.json ]] || exit $((status ? status : 3))

if [[ -n ${ISOGRAD_ACCEPT:-} ]]; then
  isograd accept nights "$tonight" --reason="$ISOGRAD_ACCEPT" || exit
fi
isograd compare nights "$tonight" --gate --keep 365 --out "$tonight"
gate=$?
exit $((status == 1 || gate == 0 ? status : gate))
