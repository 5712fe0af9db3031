import pytest
from test_manual import PAPER

import reion
from hpc.errors import BadInput
from reion.cosmology import fields
from reion.pipeline.stages import checked_run
from reion.simulators.lightcone.realisations import has_other_fields

OLDER = [*PAPER, "sets={compressor=0, estimator=8, calibration=0, test=0, mocks=2}", "defaults=1"]


def test_an_older_set_is_known_by_its_fields_and_mocks_of_other_fields_are_refused(tmp_path, monkeypatch, capsys):
    reion.simulate("zhao2022", tmp_path / "cpu", OLDER)
    with monkeypatch.context() as patch:
        fill = fields._fill
        patch.setattr(fields, "_fill", lambda noise, key: fill(noise, (*key, "as a GPU once drew it")))
        reion.simulate("zhao2022", tmp_path / "gpu", OLDER)
    on_cpu, on_gpu = (checked_run("zhao2022", tmp_path / name, OLDER) for name in ("cpu", "gpu"))
    for name in ("estimator", "mocks"):
        found = [has_other_fields(run.builder, name, run.finished_set(name)[0]) for run in (on_gpu, on_cpu)]
        assert found == [True, False]
    with pytest.raises(BadInput, match=r"mocks\.h5 holds random fields that cannot be drawn again"):
        on_gpu.builder.compare_at_mocks(on_gpu)
    for name in ("cpu", "gpu"):
        reion.simulate("zhao2022", tmp_path / name, [*OLDER, "sets.estimator=12"])
        assert ("get other realisations" in capsys.readouterr().err) == (name == "gpu")
