#!/bin/bash
# A whole run in one job.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/run.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-run --ntasks=32 --mem-per-cpu=2G --time=24:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch run "$@"
