import numpy as np
import pytest

from symmforce import InputError
from symmforce.options.declaring import choose
from symmforce.options.training import FitOptions, ModelOptions, read_config


def config(tmp_path, text):
    (tmp_path / "run.toml").write_bytes(text.encode())
    return read_config(tmp_path / "run.toml")


def test_a_config_as_windows_saves_it_with_either_spelling(tmp_path):
    values = config(tmp_path, '\ufeffl-max = 2\r\nenergy_weight = 5\r\nvalid = "v.xyz"\r\noutput = "m"\r\n')
    assert values == {"l_max": 2, "energy_weight": 5, "valid": [tmp_path / "v.xyz"], "output": tmp_path / "m"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cutof = 5", "unknown option 'cutof'; did you mean cutoff"),
        ("[train]\nepochs = 5", "unknown option 'train'"),
        ('epochs = "5"', "epochs must be a whole number"),
        ("epochs = true", "epochs must be a whole number"),
        ("time = nan", "time must be a number"),
        ('preset = "quick"', "one of g1, fast, balanced, accurate"),
        ("valid = 0.1", "valid must be a file name"),
        ("l-max = 1\nl_max = 2", "twice"),
        ("epochs = ", "not a TOML file.*line 1|not a TOML file.*end of document"),
    ],
)
def test_a_bad_config_is_refused_with_its_name(tmp_path, text, message):
    with pytest.raises(InputError, match=f"run.toml: .*({message})"):
        config(tmp_path, text)


def test_numpy_numbers_become_plain_ones_and_none_means_the_default():
    chosen = choose(FitOptions, {"seed": np.int64(3), "time": 2, "valid_fraction": None})
    assert (type(chosen.seed), type(chosen.time), chosen.valid_fraction) == (
        int,
        float,
        FitOptions.valid_fraction,
    )
    with pytest.raises(InputError, match=r"cutoff must be a number from 0\.5 to 20, not -1"):
        choose(ModelOptions, {"cutoff": -1})
