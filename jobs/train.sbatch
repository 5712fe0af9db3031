#!/bin/bash
# Training with Horovod, one rank a GPU, over several nodes.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/train.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-train --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch train "$@"
