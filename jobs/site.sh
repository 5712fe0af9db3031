# Your cluster. Edit this file, or give a copy to `reion submit --site FILE`.
ACCOUNT=""
CPU_PARTITION=""
GPU_PARTITION=""                # empty: every stage runs on CPUs, unless device = "cuda"
CPU_OPTIONS=""                  # over the scripts' own, such as "--ntasks=256 --time=24:00:00"
GPU_OPTIONS=""                  # such as "--nodes=4"
LAUNCHER="srun --mpi=pmix"      # or "mpirun"
MAX_REQUEUES=100                # a job that has reached its wall time this often fails
STOP_SECONDS=480                # ranks that have not stopped this long after the signal are killed, and the job requeues

load_modules() {
    : # module load openmpi hdf5-parallel; export PATH="$HOME/reion/.venv/bin:$PATH"
}
