import pytest
import torch


def import_monai():
    """MONAI 1.6 decorates a network with `torch.jit.interface`, which torch 2.16 lacks. Its inferers do not use it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
        return pytest.importorskip("monai")
