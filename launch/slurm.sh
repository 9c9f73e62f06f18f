#!/usr/bin/env bash
# Runs mmjax with a process for each GPU. Flags of sbatch replace the values below:
#   sbatch --nodes=4 launch/slurm.sh --config=imagenet64_score --workdir=/shared/imagenet
# Two minutes before its time is up, it saves and exits. Submit it again to go on.
#SBATCH --job-name=mmjax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# From Slurm 22.05, srun may not inherit sbatch's --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
exec srun "${PYTHON:-python3}" -m mmjax.main "$@" --distributed
