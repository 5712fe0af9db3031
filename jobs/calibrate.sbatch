#!/bin/bash
# All that follows training: fitting, the calibration campaign and the report.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/calibrate.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-calibrate --ntasks=32 --mem-per-cpu=2G --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch run "$@"
