"""What `torch.save` wrote is read without torch, and without running anything that it names."""

import fractions
import zipfile

import numpy as np
import pytest
import torch

from batonserve import BatonError
from batonserve.kernels.tensor import convert
from batonserve.models.loading.pytorch_bin import read_pytorch_bin


def test_views_and_each_type(tmp_path):
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = {"part": whole[1:3, 2:], "turned": whole.T, "half": whole.half(), "brain": whole.bfloat16()}
    torch.save(tensors | {"long": whole.long(), "step": 3}, tmp_path / "file")
    arrays = read_pytorch_bin(tmp_path / "file")
    assert arrays.pop("long").tolist() == whole.tolist() and arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(convert(arrays[name], "float32"), tensor.float())


@pytest.mark.parametrize(
    ("saved", "replaced", "message"),
    [
        ({"a": torch.ones(9)}, {"data/0": b""}, r"shape \(9,\) does not fit its 0 values"),
        ({"a": torch.ones(9)[4:]}, {"data/0": bytes(32)}, "does not fit its 8 values"),
        ({"a": torch.ones(1).expand(2**20, 2**20)}, {}, "does not fit its 1 values"),
        ({"a": torch.ones(9)}, {"byteorder": b"big"}, "not little-endian"),
        ({3: torch.ones(9)}, {}, "is not a state dict"),
        ([torch.ones(9)], {}, "is not a state dict"),
    ],
)
def test_odd_files_are_refused(tmp_path, saved, replaced, message):
    torch.save(saved, tmp_path / "sound")
    with zipfile.ZipFile(tmp_path / "sound") as sound, zipfile.ZipFile(tmp_path / "odd", "w") as odd:
        for name in sound.namelist():
            odd.writestr(name, replaced.get(name.partition("/")[2], sound.read(name)))
    with pytest.raises(BatonError, match=message):
        read_pytorch_bin(tmp_path / "odd")


def test_other_objects_and_cut_files_are_refused(tmp_path):
    path = tmp_path / "file"
    torch.save({"third": fractions.Fraction(1, 3)}, path)
    with pytest.raises(BatonError, match=r"asks for fractions\.Fraction"):
        read_pytorch_bin(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BatonError, match="is not a whole PyTorch weights file"):
        read_pytorch_bin(path)
