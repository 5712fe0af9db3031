import pytest

import reion
from hpc.errors import BadInput
from reion.config.files import MAX_EXTENDS_DEPTH


def test_a_chain_of_extends_is_read_up_to_its_limit_and_rejected_beyond(tmp_path):
    (tmp_path / "0.toml").write_text('seed = 7\nprior.a = [0, 1]\nsimulator = { kind = "python", function = "a:b" }')
    for depth in range(1, 1501):
        (tmp_path / f"{depth}.toml").write_text(f'extends = "{depth - 1}.toml"')
    assert reion.load_config(tmp_path / f"{MAX_EXTENDS_DEPTH}.toml").seed == 7
    for depth in (MAX_EXTENDS_DEPTH + 1, 1500):
        with pytest.raises(BadInput, match=rf"{depth}\.toml is too long; allowed: up to {MAX_EXTENDS_DEPTH}$"):
            reion.load_config(tmp_path / f"{depth}.toml")
