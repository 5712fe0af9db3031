#!/bin/bash
# Training with Horovod on CPUs.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/train-cpu.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-train-cpu --ntasks=4 --cpus-per-task=8 --mem-per-cpu=2G --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch train "$@"
