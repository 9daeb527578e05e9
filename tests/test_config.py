import pytest
from pydantic import Field

from photograft.config import COMPOSER_PRESETS, CUTTER_PRESETS, BaseSettings, resolve_settings
from photograft.errors import UsageError


class ToySettings(BaseSettings):
    size: int = Field(64, ge=32)
    rate: float = 0.5
    batch: int = 8


PRESETS = {"default": ToySettings(), "large": ToySettings(size=256, batch=2)}


@pytest.mark.parametrize("text", ["size = 96\nrate = 1e-3", "\ufeffsize=96 # größer\r\n\r\nrate = 0.001\r\n"])
def test_size_overrides_file_which_overrides_preset(tmp_path, text):
    (path := tmp_path / "a.toml").write_bytes(text.encode())
    assert resolve_settings(PRESETS, "large", path, None) == ToySettings(size=96, rate=0.001, batch=2)
    assert resolve_settings(PRESETS, "large", str(path), 48) == ToySettings(size=48, rate=0.001, batch=2)


def test_mapping_overrides_preset_and_is_not_mutated():
    config = {"batch": 3}
    assert resolve_settings(PRESETS, "default", config, 48) == ToySettings(size=48, batch=3)
    assert config == {"batch": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sise = 96", "no setting 'sise'; choose from: size, rate, batch"),
        (b"[train]\nsize = 96", "no setting 'train'"),
        (b"size = 8", "size cannot be 8"),
        (b"size = 40.5", "size cannot be 40.5"),
        (b"rate = nan", "rate cannot be nan"),
        (b"size = 96\nrate = 0,5", r"a\.toml is not TOML.*line 2"),
        ("size = 96".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_file_error_gives_cause(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        resolve_settings(PRESETS, "default", tmp_path / "a.toml", None)


def test_missing_preset_or_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"'huge'.*default, large"):
        resolve_settings(PRESETS, "huge", None, None)
    with pytest.raises(UsageError, match=r"Cannot open .*a\.toml"):
        resolve_settings(PRESETS, "default", tmp_path / "a.toml", None)


@pytest.mark.parametrize("settings", [*CUTTER_PRESETS.values(), *COMPOSER_PRESETS.values()])
def test_presets_have_no_class_variables(settings):
    assert not settings.__class_vars__
