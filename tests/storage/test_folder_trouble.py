"""A folder that is not as the run left it gives a message, or is left alone."""

import errno
from pathlib import Path

import pytest
from support import tiny

from firedamp import InputError, rejudge
from firedamp.commands.watch.retention import prune
from firedamp.record import samples
from firedamp.record.folder import RunFolder


def judged(path):
    with RunFolder(path) as folder:
        folder.create(tiny.manifest())
    rejudge(path)
    return path


def refuse_to_list(monkeypatch, name):
    glob = Path.glob

    def refusing(folder, pattern):
        if folder.name == name:
            raise OSError(errno.EIO, "the store said ACCESS_DENIED", str(folder))
        return glob(folder, pattern)

    monkeypatch.setattr(Path, "glob", refusing)


@pytest.mark.parametrize("name", ["requests", "segments"])
def test_rows_that_cannot_be_listed_are_named(tmp_path, monkeypatch, name):
    judged(tmp_path)
    refuse_to_list(monkeypatch, name)
    with pytest.raises(InputError, match=f"cannot read .*/{name}: the store said ACCESS_DENIED"):
        rejudge(tmp_path)


def test_a_stray_file_among_the_targets_metrics_is_named(tmp_path):
    (tmp_path / samples.FOLDER).mkdir()
    (tmp_path / samples.FOLDER / "part-000000001 copy.parquet").touch()
    with pytest.raises(InputError, match="is not a file that the run wrote"):
        samples.last_part(tmp_path)


def test_a_half_deleted_folder_or_a_failed_listing_ends_no_watch(tmp_path, monkeypatch):
    half, *_ = (judged(tmp_path / f"20260101-000000-watch-000{at}") for at in range(3))
    (half / "run.json").unlink()
    prune(tmp_path, 1)
    assert (half.exists(), len(list(tmp_path.iterdir()))) == (True, 2)
    refuse_to_list(monkeypatch, tmp_path.name)
    prune(tmp_path, 1)
