#!/bin/bash
# Simulation on GPUs, one rank a GPU. A rank's cores draw its random fields, so give it all that the node has.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/simulate-gpu.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-simulate-gpu --nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch simulate "$@"
