"""`fi` is `cascadekv.flashinfer` and, on CUDA, FlashInfer itself where that is installed."""

import cascadekv.flashinfer as ours
import pytest


@pytest.fixture(params=["ours", "real"])
def fi(request, device):
    if request.param == "ours":
        return ours
    if device != "cuda":
        pytest.skip("FlashInfer needs CUDA")
    return pytest.importorskip("flashinfer")
