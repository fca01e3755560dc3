import gc
import sys

import pytest


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        for item in [] if torch.cuda.is_available() else needing:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # the tests' tensors are too small to share out
    gc.freeze()  # else each collection walks all that torch has imported
