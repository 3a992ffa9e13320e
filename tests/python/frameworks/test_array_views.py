"""Slices and reshapes of an `Array`."""

import cascadekv as ck
import numpy as np
import pytest
from cascadekv._frameworks.array import strided_view

everywhere = pytest.mark.only_on("cpu", "cuda", "vulkan")
pytestmark = pytest.mark.default_kernels

VALUES = np.arange(120, dtype=np.int32).reshape(4, 5, 6)
s_ = np.s_


@everywhere
@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        np.int64(2),
        (),
        ...,
        s_[1:3],
        s_[::-1],
        s_[:, 1::2],
        s_[..., 2],
        s_[1, ..., 4:1:-2],
        s_[None, :, None],
        s_[3:1],
        s_[9:, 2],
        s_[1, 2, 3],
        s_[:: 2**70],
    ],
    ids=str,
)
def test_indexing_follows_numpy(device, index):
    view = ck.to_device(VALUES, device)[index]
    assert view.shape == VALUES[index].shape
    np.testing.assert_array_equal(view.numpy(), VALUES[index])
    np.testing.assert_array_equal(view[...].numpy(), VALUES[index])


@everywhere
def test_a_view_shares_and_keeps_its_memory(device):
    whole = ck.to_device(np.zeros((2, 5, 1, 8), np.float32), device)
    new, slots = ck.to_device(np.ones((1, 1, 8), np.float32), device), ck.to_device(np.array([1]), device)
    k = whole[0, 2:]
    ck.append_kv(k, whole[1, ::-2], new, new, slots)
    assert whole.reshape(2, -1, 8).numpy()[..., 0].tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 0, 0]]
    del whole
    others = [ck.to_device(np.zeros((2, 5, 1, 8), np.float32), device) for _ in range(4)]
    assert k.numpy().sum() == 8, f"overwritten by one of {others}"


def test_iteration_gives_views_of_the_first_axis():
    assert [view.numpy().tolist() for view in ck.to_device(VALUES, "cpu")] == VALUES.tolist()


def test_a_view_exports_its_strides():
    array = ck.to_device(VALUES, "cpu")
    exported = np.from_dlpack(array[1:, ::2])
    np.testing.assert_array_equal(exported, VALUES[1:, ::2])
    assert np.shares_memory(exported, array.numpy())


@pytest.mark.parametrize("shape", [(120,), (-1, 3), (2, 1, -1, 5)])
def test_reshape(shape):
    array = ck.to_device(VALUES, "cpu")
    for view in (array.reshape(shape), array.reshape(*shape)):
        np.testing.assert_array_equal(view.numpy(), VALUES.reshape(shape))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda a: a[4], IndexError, "index 4 is outside axis 0, which has size 4"),
        (lambda a: a[0, -6], IndexError, "index -6 is outside axis 1"),
        (lambda a: a[0, 0, 0, 0], IndexError, "expected at most 3 axes"),
        (lambda a: a[..., 0, ...], IndexError, r"one \.\.\."),
        (lambda a: a[None, None, None], IndexError, "makes 6 axes, expected at most 5"),
        (lambda a: a[[0, 1]], TypeError, "an index is a list"),
        (lambda a: list(a[0, 0, 0]), TypeError, "no axes cannot be iterated"),
        (lambda a: a[True], TypeError, "an index is a bool"),
        (lambda a: a.reshape(7, -1), ValueError, "expected 120 elements"),
        (lambda a: a.reshape(-1, -120), ValueError, "expected 120 elements"),
        (lambda a: a[:, 1:].reshape(-1), ValueError, "not contiguous"),
        (lambda a: strided_view(a, [2], [120]), ValueError, "reaches outside the array"),
        (lambda a: strided_view(a, [2], [-1]), ValueError, "reaches outside the array"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        make(ck.to_device(VALUES, "cpu"))
