#!/bin/bash
# All that follows training, for device = "cuda": fitting, the calibration campaign and the report.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/calibrate-gpu.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-calibrate-gpu --nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch run "$@"
