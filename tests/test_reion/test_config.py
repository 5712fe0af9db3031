import re
import sys

import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from hpc.settings import fingerprint
from reion.config import load_config, parse_config, stored_config
from reion.inference.design import Design, Sharing
from reion.presets import presets


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["simulator.cels=66"], "simulator.cels = 66 is not a setting; allowed: kind, engine, box_mpc, cells"),
        (["sed=2"], "sed = 2 is not a setting; allowed: seed"),
        (["simulator.cells=2"], "simulator.cells = 2: it should be greater than or equal to 8"),
        (["simulator.cells=true"], "simulator.cells = True: it should be a valid integer"),
        (["simulator.box_mpc=nan"], "simulator.box_mpc = nan: it should be a finite number"),
        (["simulator.engine=fast"], "simulator.engine = 'fast': it should be 'torch' or '21cmfast'"),
        (["simulator.boxes=200"], "simulator.boxes = 200 of 64 Mpc from z_min = 7.51 would end beyond z = 35"),
        (["simulator.cosmology.h=67.8"], "simulator.cosmology.h = 67.8: it should be less than or equal to 1.2"),
        (["estimator.kind=abc"], "estimator.kind = 'abc' is unknown; allowed: delfi, bnre, npe, gaussian"),
        (["compressor.training.epoch=3"], "compressor.training.epoch = 3 is not a setting"),
        (["prior.log10_tvir=[1e4, 1e6]"], "it is a logarithm, so linear values would be [4, 6]"),
        (["prior.log10_zeta=[10, 250]"], "prior.log10_zeta = [10, 250] must lie within [0, 3.5]"),
        (["prior.log10_zeta=[2, 1]"], "prior.log10_zeta = [2.0, 1.0] must be [low, high]"),
        (["prior.L_X=[39, 41]"], "prior.L_X is not a parameter of this simulator; allowed: log10_tvir, log10_zeta"),
        (["simulator.rsd=true"], "simulator.rsd = True needs a template"),
        (["sets.mocks=2", "design.mocks.far=[7, 2]"], "design.mocks.far = [7.0, 2.0] must be a point inside the prior"),
        (["power_mcmc={}"], "power_mcmc needs design.mocks"),
        (["prior={log10_tvir=[4, 6]}"], "prior.log10_zeta is required"),
        (["sets.test=-1"], "sets.test = -1"),
        (["sets.estimator=5"], "sets.estimator = 5 is too few"),
        (["sets.compressor=100000000"], "GB free"),
        (["design.share.test=2"], "design.share.test = 2 is not a setting"),
        (["estimator.kind=gaussian"], "needs repeated nodes"),
        (["estimator.kind=gaussian", "design.grid=[3, 3]", "posterior.sampler=nuts"], "needs gradients"),
        (["compressor.kind=zhao_cnn"], "does not fit x of shape (16, 16, 160)"),
        (["compressor.kind=none"], "would pass on 40960 values a row"),
        (["prior.log10_zeta=[2, 2.000000000001]"], "is too narrow for float64, which has 2,252 steps"),
        (["seed=" + "[" * 2000 + "]" * 2000], "--set seed nests lists or tables more than 20 deep"),
        (["a." * 2000 + "b=1"], "nests lists or tables more than 20 deep"),
        (["calibration.draws=100000", "sets.test=1000000"], "(1,001,000) × calibration.draws (100,000)"),
        (["calibration.draws=100000", "sets.calibration=5000"], "that fit the correction (2,000)"),
        (["posterior={sampler='emcee', walkers=10000, steps=1000000}"], "posterior.walkers (10,000) × posterior.steps"),
        (["posterior={sampler='nuts', steps=1000000, extensions=8}"], "2^posterior.extensions (256)"),
        (["design.grid=[10000, 10000]"], "at most 1,000,000 nodes"),
        (["estimator.ensemble=100", f"campaign.seeds={list(range(1000))}"], "× campaign.seeds (1,000)"),
        (["estimator.label=caf\udce9"], "is not text in UTF-8"),
        (["simulator.cells=512", "simulator.boxes=35"], "simulator.cells³ (134,217,728) × simulator.boxes (35)"),
        (["compressor={kind='zhao_cnn', filters=[4096, 4096]}"], "(16,777,216) × kernel³ (125)"),
        (["seed"], "must have the form KEY=VALUE"),
    ],
)
def test_a_bad_config_is_named_before_any_work(tmp_path, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        reion.run("demo", tmp_path / "run", overrides)
    assert not list(tmp_path.rglob("*.h5"))


@pytest.mark.parametrize("name", presets())
def test_a_preset_survives_being_stored(name):
    config = load_config(name)
    assert parse_config(config.model_dump(mode="json")) == config


def test_one_nested_key_leaves_the_parts_other_defaults():
    recipe = load_config("demo", ["compressor.kind=zhao_cnn", "compressor.training.epochs=3"]).compressor.training
    assert (recipe.epochs, recipe.optimizer, recipe.learning_rate) == (3, "rmsprop", 0.0085)


def test_a_new_kind_drops_the_old_kinds_settings_whatever_the_order():
    assert load_config("zhao2022", ["estimator.gamma=10", "estimator.kind=bnre"]).estimator.gamma == 10


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    clean = load_config(support.write_config(tmp_path, support.TOY))
    (tmp_path / "windows.toml").write_text(support.TOY, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "windows.toml") == clean


def test_lists_in_a_campaign_multiply_out():
    table = "{kind='bnre', gamma=[1, 2], training={epochs=[3, 4]}}, {kind='delfi', components=[[1], [2, 3]]}"
    *ratios, first, second = load_config("demo", [f"campaign.estimators=[{table}]"]).estimators
    assert [(e.gamma, e.training.epochs) for e in ratios] == [(1, 3), (1, 4), (2, 3), (2, 4)]
    assert (first.components, second.components) == ([1], [2, 3])


@pytest.mark.parametrize("share", [1, 4, 5])
def test_blocks_and_groups_are_latin_hypercubes_and_growth_keeps_rows(share):
    design = Design(share=Sharing(estimator=share))
    points, groups = design.points(3, "estimator", [40, 20, 7], 3)
    assert (points[:40] == design.points(3, "estimator", [40], 3)[0]).all()
    parts = [points[:40], points[40:60], *(points[groups == group] for group in np.unique(groups))]
    for part in parts:
        assert (np.arange(len(part)) == np.sort((part * len(part)).astype(int), 0).T).all()
    assert np.bincount(groups).max() == share


def test_held_out_sets_are_separate_draws_that_can_grow():
    test, groups = Design().points(3, "test", [50, 10], 2)
    assert (test[:50] == Design().points(3, "test", [50], 2)[0]).all()
    assert not np.isin(test, Design().points(3, "calibration", [60], 2)[0]).any()
    assert len(set(groups)) == 60


def test_a_shareable_config_has_no_local_path_and_parses_without_the_files(tmp_path):
    np.savez(tmp_path / "rows.npz", theta=np.linspace(0, 1, 200), x=np.ones((200, 2)))
    text = '[simulator]\nkind = "table"\npath = "rows.npz"\n[prior]\na = [0, 1]\n'
    (tmp_path / "c.toml").write_text(text)
    config = load_config(tmp_path / "c.toml")
    (tmp_path / "rows.npz").unlink()
    shared = stored_config(config.shareable())
    assert (config.simulator.path, shared.simulator.path) == (str(tmp_path / "rows.npz"), "rows.npz")
    assert shared.sets == config.sets


def load_text(folder, text, *overrides):
    return load_config(support.write_config(folder, text), overrides)


def test_a_path_is_relative_to_the_file_that_states_it(tmp_path, monkeypatch):
    for name in ("base", "mine", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    base = load_text(tmp_path / "base", 'extends = "forest-demo"\n[simulator]\nquasars = "list.csv"')
    text = 'extends = "../base/config.toml"\n[simulator]\nskewer_file = "nyx.h5"'
    mine, overridden = load_text(tmp_path / "mine", text), load_text(tmp_path / "mine", text, "simulator.quasars=q.csv")
    assert base.simulator.quasars == mine.simulator.quasars == str(tmp_path / "base/list.csv")
    assert mine.simulator.skewer_file == overridden.simulator.skewer_file == str(tmp_path / "mine/nyx.h5")
    assert overridden.simulator.quasars == str(tmp_path / "elsewhere/q.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "forest-demo"\n[simulator.background]\ncells = 512\nrealisations = 100', "× realisations"),
        ('extends = "config.toml"', "extends itself"),
        ("seed = " + "[" * 2000 + "]" * 2000, "more than 20 deep"),
        ("a." * 2000 + "b = 1", "more than 20 deep"),
        (support.TOY.replace("[-1.0, 1.0]", "[-1e308, 1e308]"), "must have a size between"),
        ('[simulator]\nkind = "python"\nfunction = "toys:noisy"', "prior is required"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("section", "key", "table", "other"),
    [
        ("estimator", "kind", "hidden = 7", "bnre"),
        ("compressor", "kind", "width = 7", "power"),
        ("posterior", "sampler", "draws = 700", "smc"),
    ],
)
def test_a_kind_that_was_the_default_is_replaced_like_one_that_was_named(tmp_path, section, key, table, other):
    bare = '[simulator]\nkind = "lightcone"\n[prior]\nlog10_tvir = [4, 6]\nlog10_zeta = [1, 2]\n'
    (tmp_path / "base.toml").write_text(f"{bare}[{section}]\n{table}")
    base = load_config(tmp_path / "base.toml")
    fresh = load_text(tmp_path, bare, f"{section}.{key}={other}")
    for kind, expected in ((other, fresh), (getattr(getattr(base, section), key), base)):
        assert load_config(tmp_path / "base.toml", [f"{section}.{key} = {kind}"]) == expected
        assert load_text(tmp_path, f'extends = "base.toml"\n[{section}]\n{key} = "{kind}"') == expected


def test_estimator_settings_that_a_campaign_would_ignore_are_refused(tmp_path):
    with pytest.raises(BadInput, match="'epochs': 2}} would have no effect"):
        load_config("gonzalez2025", ["estimator.training.epochs=2"])
    with pytest.raises(BadInput, match="would have no effect"):
        load_text(tmp_path, 'extends = "zhao2022-ndes"\n[estimator]\nensemble = 3')
    both = support.TOY + '[[campaign.estimators]]\nkind = "bnre"'
    with pytest.raises(BadInput, match="would have no effect"):
        load_text(tmp_path, both)
    assert load_text(tmp_path, both, "campaign.estimators=[]").estimators[0].components == [1]


def test_the_order_of_the_prior_is_part_of_a_config(tmp_path):
    config, swapped = support.write_config(tmp_path, support.TOY), ["prior={b=[0, 10], a=[-1, 1]}"]
    assert fingerprint(load_config(config)) != fingerprint(load_config(config, swapped))
    reion.simulate(config, tmp_path / "run")
    reion.simulate(config, tmp_path / "run", swapped, replace=True)
    assert list(load_config(tmp_path / "run" / "config.json").prior) == ["b", "a"]


UNDER_A_CAP = """
import resource, sys, reion, reion.pipeline.stages
from hpc.errors import JobError
config, out = sys.argv[1:]
reion.simulate(config, out)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
values = list(range(1, 101))
lists = f"hidden={values}, ensemble={values}, gamma={values}, training={{epochs={values}}}"
for overrides in (
    [f"campaign={{seeds={values}, estimators=[{{kind='bnre', {lists}}}]}}"],
    ["sets.estimator=100000000", *(f"prior.{name}=[0, 1]" for name in "cdefgh")],
    ["sets.estimator=100000000"],
    ["sets.estimator=13000000"],
    ["estimator={kind='npe', hidden=4096, transforms=100}"],
):
    try:
        reion.run(config, out, overrides)
    except JobError as error:
        print("refused:", error)
"""


def test_work_that_is_too_large_is_a_message_under_a_memory_cap(tmp_path):
    output = support.call([sys.executable, "-c", UNDER_A_CAP, support.write_config(tmp_path, support.TOY), tmp_path])
    expected = [
        "multiply out to 100,000,000 estimators",
        "sets.estimator (100,000,000) × parameters (8)",
        "sets.estimator = 100,000,000 needs at least 3.2 GB of memory",
        "laying out sets.estimator = 13,000,000 needs at least 0.6 GB",
        "out of memory",
    ]
    for message, part in zip(re.findall("refused: .*", output), expected, strict=True):
        assert part in message
