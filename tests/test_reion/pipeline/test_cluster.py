import os
import shutil
import tempfile

import pytest
import support

import reion
from reion.pipeline import doctor
from reion.pipeline.submit import JOBS

SITE = """
CPU_OPTIONS="--ntasks=2 --cpus-per-task=1 --mem-per-cpu=1G {options}"
LAUNCHER="{launcher}"
STOP_SECONDS=60
"""
WAIT = 'while [ -n "$(squeue -h)" ]; do sleep 0.5; done; squeue -h -t all -O name,state,restartcnt'


def with_slurm(script, *arguments, cwd, timeout=600):
    support.need(shutil.which("slurmctld") and os.geteuid() == 0, "Slurm, or root to start it")
    with tempfile.TemporaryDirectory() as folder:  # short, for its sockets' sake
        command = ["unshare", "-n", "bash", support.TESTS / "private_slurm.sh", folder, "bash", "-c", script, "-"]
        return support.call([*command, *arguments], cwd=cwd, timeout=timeout)


def job_states(output):
    return {line.split()[0]: line.split()[1:] for line in output.splitlines() if line.startswith("reion-")}


def test_a_dry_run_prints_what_is_left_and_writes_nothing(tiny_run, tmp_path, capsys):
    (tmp_path / "site.sh").write_text('ACCOUNT=cosmo\r\nGPU_PARTITION="big"\r\n')
    reion.submit(tiny_run[0], tmp_path / "run", site=tmp_path / "site.sh", dry_run=True)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("# =====")] == [
        "# ===== simulate-gpu: sbatch --account=cosmo --partition=big",
        "# ===== train: sbatch --account=cosmo --partition=big",
        "# ===== calibrate: sbatch --account=cosmo",
    ]
    assert not (tmp_path / "run").exists()
    reion.submit(*tiny_run, ["estimator.hidden=7"], dry_run=True)
    assert capsys.readouterr().out.count("# =====") == 1
    reion.submit(*tiny_run, dry_run=True)
    assert "is finished" in capsys.readouterr().out


@pytest.mark.parametrize("preset", ["demo", "forest-demo"])
def test_a_login_node_submits_for_gpus_and_every_job_asks_for_them(preset, tmp_path, capsys):
    (tmp_path / "site.sh").write_text("CPU_PARTITION=small\nGPU_PARTITION=big\n")
    reion.submit(preset, tmp_path / "run", ["device=cuda"], tmp_path / "site.sh", dry_run=True)
    jobs = capsys.readouterr().out.split("# ===== ")[1:]
    assert jobs[0].startswith("simulate-gpu") and jobs[-1].startswith("calibrate-gpu")
    assert all("--partition=big" in job and "--gpus-per-node" in job for job in jobs)


SIGNALLED_AT_ONCE = """
source "$1"
began=$(date +%s)
squeue() {{ [ "${{@: -1}}" = %T ] && echo RUNNING || echo $began $((began + {seconds})); }}
scontrol() {{ echo "$1 after $(($(date +%s) - began))"; }}
load_modules() {{ :; }}
ranks() {{ trap 'exit 75' USR1; kill -USR1 $$; while sleep 0.05; do :; done; }}
LAUNCHER=ranks SLURM_RESTART_COUNT={restarts}
launch run
"""


@pytest.mark.parametrize(("seconds", "min_work"), [(4, 2), (10**6, 0)])
def test_a_short_job_works_for_half_its_time_before_it_requeues(seconds, min_work):
    script = SIGNALLED_AT_ONCE.format(seconds=seconds, restarts=99)
    output = support.call(["bash", "-c", script, "-", JOBS / "launch.sh"], status=75, timeout=60)
    assert int(output.removeprefix("requeue after ")) >= min_work


def test_a_job_whose_launcher_hangs_after_the_signal_still_requeues():
    script = SIGNALLED_AT_ONCE.format(seconds=10**6, restarts=0).replace("trap 'exit 75' USR1", "trap : USR1")
    command = ["bash", "-c", script, "-", JOBS / "launch.sh"]
    assert "requeue after" in support.call(command, status=137, environment={"STOP_SECONDS": "1"}, timeout=60)


def test_a_job_does_not_requeue_for_ever():
    script = SIGNALLED_AT_ONCE.format(seconds=10**6, restarts=100)
    output = support.call(["bash", "-c", script, "-", JOBS / "launch.sh"], status=75, timeout=60)
    assert "requeued 100 times" in output and "requeue after" not in output


@pytest.mark.long
def test_slurms_own_early_signal_does_not_stop_a_short_job(tmp_path):
    """Slurm looks at wall times every 30 s, so its signal comes while the job sleeps."""
    site = SITE.format(options="--time=5", launcher="sleep_instead") + "sleep_instead() { sleep 40; }"
    (tmp_path / "site.sh").write_text(site)
    states = job_states(with_slurm(f"reion submit forest-demo --out run --site site.sh; {WAIT}", cwd=tmp_path))
    assert list(states.values()) == [["COMPLETED", "0"]] * 2


def test_a_signalled_job_requeues_and_a_failed_one_cancels_what_follows(toy_run, tmp_path):
    (tmp_path / "site.sh").write_text(SITE.format(options="", launcher="mpirun"))
    awkward = tmp_path / """it's a "run" $(touch injected) 100%j"""
    script = f"""
        TOY_SECONDS=0.03 reion submit "$1" --out "$2" --site site.sh
        until reion status "$2" 2>&1 | grep -Eq '^estimator +600 +[1-9]' || [ -z "$(squeue -h)" ]; do sleep 0.1; done
        scancel --batch --signal=USR1 --name=reion-simulate
        {WAIT}
        echo SECOND RUN
        TOY_LIMIT=0 reion submit "$1" --out failing --site site.sh --set simulator.function=toys:fails_above
        {WAIT} --jobs=3,4
    """
    first, second = with_slurm(script, toy_run[0], awkward, cwd=tmp_path).split("SECOND RUN")
    assert job_states(first) == {"reion-simulate": ["COMPLETED", "1"], "reion-calibrate": ["COMPLETED", "0"]}
    assert job_states(second) == {"reion-simulate": ["FAILED", "0"], "reion-calibrate": ["CANCELLED", "0"]}
    support.assert_same_simulations(awkward, toy_run[1])
    assert (awkward / "report.html").exists() and not (tmp_path / "injected").exists()


def test_the_doctor_knows_whether_srun_can_start_ranks(tmp_path):
    script = """
        srun --mpi=pmix true && echo RANKS STARTED
        python -c 'from reion.pipeline.doctor import _slurm; print(_slurm())'
    """
    output = with_slurm(script, cwd=tmp_path)
    assert "state='ok'" in output
    assert ("RANKS STARTED" in output) != ('LAUNCHER="mpirun"' in output)


@pytest.mark.long
def test_the_demo_outlives_its_wall_time(tmp_path):
    support.need("RANKS STARTED" in with_slurm("srun --mpi=pmix echo RANKS STARTED || :", cwd=tmp_path), "libpmix-dev")
    (tmp_path / "site.sh").write_text(SITE.format(options="--time=2 --signal=B:USR1@70", launcher="srun --mpi=pmix"))
    states = job_states(with_slurm(f"reion submit demo --out run --site site.sh; {WAIT}", cwd=tmp_path, timeout=1800))
    assert [state for state, _ in states.values()] == ["COMPLETED"] * 3
    assert int(states["reion-simulate"][1]) >= 1
    support.reion("simulate", "demo", "--out", tmp_path / "undisturbed", ranks=2)
    support.assert_same_simulations(tmp_path / "run", tmp_path / "undisturbed")


TWO_HOSTS = """
set -eu
mount -t tmpfs tmpfs /run
ip netns add far
ip link add near0 type veth peer name far0 netns far
ip addr add 10.77.0.1/24 dev near0 && ip -n far addr add 10.77.0.2/24 dev far0
for link in lo near0; do ip link set $link up; done
for link in lo far0; do ip -n far link set $link up; done
printf '127.0.0.1 localhost\\n10.77.0.1 near\\n10.77.0.2 far\\n' > hosts && mount --bind hosts /etc/hosts
hostname near
cat > agent <<'END'
#!/bin/bash
while [[ $1 = -* ]]; do shift; done
exec ip netns exec far unshare -u bash -c "hostname far; ${*:2}"
END
chmod +x agent
unset OMPI_MCA_btl OMPI_MCA_oob_tcp_if_include
export OMPI_MCA_plm_rsh_agent=$PWD/agent PRTE_MCA_plm_ssh_agent=$PWD/agent
mpirun --host near:1,far:1 --bind-to none -n 2 hostname
mpirun --host near:1,far:1 --bind-to none -n 2 "$@"
"""


@pytest.mark.long
@pytest.mark.parametrize(("backend", "name"), [("auto", "Horovod"), ("torch", "torch.distributed")])
def test_ranks_on_two_hosts_do_every_stage(tiny_run, tmp_path, backend, name):
    support.need(os.geteuid() == 0, "root, for network namespaces")
    command = [*support.REION, "run", tiny_run[0], "--out", tmp_path / "run", "--set", f"compressor.backend={backend}"]
    output = support.call(
        ["unshare", "-n", "-m", "-u", "bash", "-c", TWO_HOSTS, "-", *command], cwd=tmp_path, timeout=240
    )
    assert {"near", "far"} <= set(output.splitlines())
    assert f"2 rank(s) on cpu ({name})" in output and "report: wrote" in output
    support.assert_same_simulations(tmp_path / "run", tiny_run[1])


def test_the_doctor_ends_a_sum_over_gpus_that_hangs(tmp_path, monkeypatch):
    hang = f"trap 'touch {tmp_path}/ended; exit' TERM; while sleep 0.1; do :; done"
    for name, text in {"nvidia-smi": "echo GPU 0: mock", "mpirun": hang}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(doctor, "_GPU", "pass")
    findings = doctor._gpu(has_mpi=True)
    assert next(findings).state == "ok"
    monkeypatch.setattr(doctor, "SECONDS_PER_PROBE", 1)
    _, state, advice = next(findings)
    assert state == "broken" and "no answer in 1 s" in advice and (tmp_path / "ended").exists()


def test_the_doctor_finds_this_stack_sound_and_a_broken_launcher_broken(tmp_path, monkeypatch):
    for module in ("horovod", "py21cmfast"):
        support.need_module(module)
    for name, value in support.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    states = {finding.part: finding.state for finding in reion.doctor()}
    assert [states[part] for part in ("MPI", "parallel HDF5", "Horovod", "21cmFAST")] == ["ok"] * 4
    (tmp_path / "mpirun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    _, state, advice = next(reion.doctor())
    assert state == "broken" and "separate one-rank jobs" in advice
