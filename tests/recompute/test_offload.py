import errno
import os
import re
import tempfile

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from flatparam._recompute import offload
from tests.helpers import gradient, probe, randn


def wavy(w, batch):
    return (w * batch).sin().square().sum()


class Run:
    def __init__(self, folder, loss=wavy, **options):
        self.start, self.batches = randn(1500).requires_grad_(), randn(6, 1500)
        options |= {"mode": "recompute", "offload": folder}
        self.vector = fp.unroll(loss, self.start, self.batches, fp.adam(0.05), **options).vector

    def check(self, **options):
        expected = gradient(probe(fp.unroll(wavy, self.start, self.batches, fp.adam(0.05)).vector), self.start)
        assert_close(gradient(probe(self.vector), self.start, **options), expected)


@pytest.fixture(autouse=True)
def streams(monkeypatch):
    """The files that the test's loops have opened."""
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: opened.append(make(**options)) or opened[-1])
    return opened


def sizes(streams):
    return [os.fstat(stream.fileno()).st_size for stream in streams if not stream.closed]


def test_one_file_without_a_name_goes_with_the_last_pass_or_with_the_result(tmp_path, streams):
    run = Run(str(folder := tmp_path / "new" / "folder"), snapshots=4)
    assert not list(folder.iterdir()), "so a kill leaves nothing"
    for _ in range(3):
        run.check(retain_graph=True)
        (size,) = sizes(streams)
        assert 9 * run.start.nbytes < size < 13 * run.start.nbytes
    run.check()
    assert not sizes(streams)
    run = Run(folder)
    assert sizes(streams)
    del run
    assert not sizes(streams)


def test_two_runs_share_a_folder_and_leave_other_files_alone(tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    for run in [Run(tmp_path, snapshots=3), Run(tmp_path)]:
        run.check()
    assert list(tmp_path.iterdir()) == [other]


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run("scratch", snapshots=2)
    monkeypatch.chdir("/")
    run.check()


@pytest.mark.parametrize("damage", ["cut short", "a bit", "the last bit", "two words"])
def test_a_damaged_snapshot_is_named(tmp_path, damage, streams):
    run, (stream,) = Run(tmp_path), streams
    stream.seek(0)
    data = bytearray(stream.read())
    if damage.endswith("bit"):
        data[5000 if damage == "a bit" else -1] ^= 1
    if damage == "two words":
        data[4000:4016] = data[4008:4016] + data[4000:4008]
    stream.seek(0), stream.write(data), stream.truncate(len(data) - 8 * (damage == "cut short"))
    with pytest.raises(RuntimeError, match=re.escape(f"a snapshot in {tmp_path} is not what was written")):
        run.vector.sum().backward()
    assert run.start.grad is None
    assert not sizes(streams)


def test_a_full_disk_is_named(tmp_path, monkeypatch, streams):
    room, write = iter(range(7)), offload._write

    def write_until_full(file, tensor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, tensor)

    monkeypatch.setattr(offload, "_write", write_until_full)
    with pytest.raises(OSError, match=f"No space left on device.*lower snapshots.*{tmp_path}") as raised:
        Run(tmp_path)
    assert raised.value.errno == errno.ENOSPC
    assert not sizes(streams)


@pytest.mark.parametrize("failing_run", [4, 8])
def test_an_exception_in_either_pass_leaves_no_files(tmp_path, failing_run, streams):
    runs = []

    def loss(w, batch):
        runs.append(len(sizes(streams)))
        if len(runs) == failing_run:
            raise KeyboardInterrupt
        return wavy(w, batch)

    with pytest.raises(KeyboardInterrupt) as raised:  # its traceback holds the loop's frames
        Run(tmp_path, loss).vector.sum().backward()
    assert raised.tb is not None
    assert runs[-1] > 0
    assert not sizes(streams)


def test_a_file_in_the_place_of_the_folder_is_refused(tmp_path):
    (path := tmp_path / "file").touch()
    with pytest.raises(OSError, match="offload must be a folder"):
        Run(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool])
def test_a_file_gives_back_any_tensor(tmp_path, dtype):
    tree = {"strided": randn(70, 90).to(dtype).T[::2], "empty": torch.zeros(0), "scalar": torch.tensor(3), "count": 2}
    assert_close(offload.InFile(offload.SnapshotFile(tmp_path), tree).load(), tree, rtol=0, atol=0)
