#!/bin/bash
# Sequential rounds and their report on CPUs, one rank a core.
# From the project's folder: sbatch -A ACCOUNT -p PARTITION jobs/rounds.sbatch CONFIG --out RUN
#SBATCH --job-name=reion-rounds --ntasks=32 --mem-per-cpu=2G --time=12:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
source jobs/site.sh
source jobs/launch.sh
launch run "$@"
