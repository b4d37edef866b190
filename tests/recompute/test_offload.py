import errno
import re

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


def files(folder):
    return sorted(folder.iterdir(), key=lambda path: path.stat().st_size)


def test_files_go_with_the_last_pass_or_with_the_result(tmp_path):
    run = Run(str(folder := tmp_path / "new" / "folder"), snapshots=4)
    assert len(files(folder)) == 4
    run.check(retain_graph=True)
    run.check()
    assert not files(folder)
    run = Run(folder)
    assert len(files(folder)) == 6
    del run
    assert not files(folder)


def test_two_runs_share_a_folder_and_leave_other_files_alone(tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    for run in [Run(tmp_path, snapshots=3), Run(tmp_path)]:
        run.check()
    assert files(tmp_path) == [other]


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run("scratch", snapshots=2)
    monkeypatch.chdir("/")
    run.check()


@pytest.mark.parametrize("damage", ["removed", "cut short", "a bit", "the last bit", "swapped", "two words"])
def test_a_damaged_snapshot_is_named(tmp_path, damage):
    run = Run(tmp_path)
    *_, other, path = files(tmp_path)
    data = bytearray(path.read_bytes())
    if damage.endswith("bit"):
        data[5000 if damage == "a bit" else -1] ^= 1
    if damage == "two words":
        data[4000:4016] = data[4008:4016] + data[4000:4008]
    path.write_bytes({"cut short": data[:-8], "swapped": other.read_bytes()}.get(damage, data))
    if damage == "removed":
        path.unlink()
    with pytest.raises((OSError, RuntimeError), match=re.escape(path.name)):
        run.vector.sum().backward()
    assert run.start.grad is None
    assert not files(tmp_path)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    room, write = iter(range(7)), offload._write

    def write_until_full(file, tensor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, tensor)

    monkeypatch.setattr(offload, "_write", write_until_full)
    with pytest.raises(OSError, match=r"No space left on device.*lower snapshots.*flatparam-.*\.snapshot") as raised:
        Run(tmp_path)
    assert raised.value.errno == errno.ENOSPC
    assert not files(tmp_path)


@pytest.mark.parametrize("failing_run", [4, 8])
def test_an_exception_in_either_pass_leaves_no_files(tmp_path, failing_run):
    runs = []

    def loss(w, batch):
        runs.append(len(files(tmp_path)))
        if len(runs) == failing_run:
            raise KeyboardInterrupt
        return wavy(w, batch)

    with pytest.raises(KeyboardInterrupt) as raised:  # its traceback holds the loop's frames
        Run(tmp_path, loss).vector.sum().backward()
    assert raised.tb is not None
    assert runs[-1] > 0
    assert not files(tmp_path)


def test_a_file_in_the_place_of_the_folder_is_refused(tmp_path):
    (path := tmp_path / "file").touch()
    with pytest.raises(OSError, match="offload must be a folder"):
        Run(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool])
def test_a_file_gives_back_any_tensor(tmp_path, dtype):
    tree = {"strided": randn(70, 90).to(dtype).T[::2], "empty": torch.zeros(0), "scalar": torch.tensor(3), "count": 2}
    assert_close(offload.InFile(tmp_path, tree).load(), tree, rtol=0, atol=0)
