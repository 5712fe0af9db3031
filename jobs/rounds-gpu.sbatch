#!/bin/bash
# Sequential rounds and their report on GPUs, one rank a GPU.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/rounds-gpu.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-rounds-gpu --nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch run "$@"
