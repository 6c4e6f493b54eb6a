import numpy as np
import pytest
from tiny import config_for

from batonserve import BatonError
from batonserve.bench.kernels import sparse
from batonserve.engine.builder import load_kernels


@pytest.mark.slow
def test_each_case_is_run_and_has_a_row_in_the_table(checkpoints, monkeypatch):
    """A timer that only runs the work stands in for the one that needs CUDA graphs."""
    engine_config = config_for(checkpoints.mixture("glm5"), max_model_len=64)
    monkeypatch.setattr(sparse, "graph_seconds", lambda _, work: work() or 3e-6)
    cases = [sparse.Case(2, 32), sparse.Case(1, 64, 5)]
    timed = sparse.time_cases(engine_config.source.config, load_kernels(engine_config), cases)
    assert np.allclose([(case["step_seconds"], case["choice_seconds"]) for case in timed], (3e-6, 1e-6))
    shown = sparse.table({"shape": "tiny", "card": "none", "layers": 3, "cases": timed})
    assert list(shown.columns[0].cells) == ["decode 2", "prefill 5"]


def test_a_shape_without_an_indexer_is_refused(checkpoints):
    engine_config = config_for(checkpoints.get())
    with pytest.raises(BatonError, match="with sparse attention"):
        sparse.run(engine_config, load_kernels(engine_config))
