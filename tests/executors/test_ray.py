import pytest

from mtl_core.executors.ray import create_remote_function


@pytest.mark.slow
def test_gpu_worker_is_reused_between_calls():
    import ray

    assert ray.remote(num_gpus=1)(lambda: None)._max_calls == 1  # Ray's default
    assert create_remote_function(cpu_count=1, gpu_count=1)._max_calls == 0
