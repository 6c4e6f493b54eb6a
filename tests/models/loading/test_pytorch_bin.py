"""What `torch.save` wrote is read without torch, and without running anything that it names."""

import fractions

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


def test_other_objects_and_cut_files_are_refused(tmp_path):
    path = tmp_path / "file"
    torch.save({"third": fractions.Fraction(1, 3)}, path)
    with pytest.raises(BatonError, match=r"asks for fractions\.Fraction"):
        read_pytorch_bin(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BatonError, match="is not a whole PyTorch weights file"):
        read_pytorch_bin(path)
