"""Keys follow the weights, as SGLang's own updater changes them in a small model. No server runs without a GPU."""

import contextlib
import gc
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context
from sglang_pools import host_pool, slots, storage_config
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: F401, since it registers the "fake" back end

from tensorway import TensorwayError

DYNAMIC = {"backend_name": "tensorway", "module_path": "tensorway.engines.sglang", "class_name": "TensorwayStorage"}
KEYS = [f"{number:064x}" for number in range(4)]


@pytest.fixture(scope="module", autouse=True)
def no_torchvision():
    """SGLang imports every model's configuration, and some of those torchvision, which needs CUDA's torch."""
    assert not transformers.utils.is_torchvision_available()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".io"):
            patch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock(__spec__=mock.Mock()))
        # Now, since its failed imports keep their callers' frames, and so would keep the first test's model.
        import sglang.srt.model_executor.model_runner  # noqa: F401

        yield


def weights(seed):
    return torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.weight = torch.nn.Parameter(weights(seed))

    def load_weights(self, named):
        for name, tensor in named:
            self.get_parameter(name).data.copy_(tensor)


class Server:
    """What a scheduler's process holds."""

    def __init__(self, address, seed, options, config):
        from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

        self.model = model = Model(seed)
        unused = dict.fromkeys(("update_model_fields", "recapture_cuda_graph", "get_model_runner"))
        described = SimpleNamespace(hf_config=transformers.LlamaConfig(**config))
        self.updater = WeightUpdater(
            tp_rank=0,
            device="cpu",
            gpu_id=0,
            model_config=described,
            custom_weight_loaders={},
            get_model=lambda: model,
            **unused,
        )
        self.pool = host_pool()
        extra = {**DYNAMIC, "interface_v1": 1, "address": address, "timeout": 20, **options}
        self.backend = StorageBackendFactory.create_backend("dynamic", storage_config(extra_config=extra), self.pool)
        self.backend.register_mem_pool_host(self.pool)

    def hits(self):
        return self.backend.batch_exists(KEYS)

    def serve(self):
        """Computes KV and stores it. Returns whether that was kept."""
        from sglang.srt.model_executor.model_runner import ModelRunner

        with pytest.raises(RuntimeError, match="no GPU"):
            ModelRunner.forward(SimpleNamespace(model=SimpleNamespace(_weights_invalid_error="no GPU")), None)
        return all(self.backend.batch_set_v1(KEYS, slots(self.pool, range(4))))

    def update(self, seed, meanwhile=lambda: None):
        self.updater.begin_weight_update()
        assert self.updater.load_weights_from_distributed([("weight", weights(seed))])[0]
        meanwhile()
        assert self.updater.end_weight_update(run_post_load=False) is None

    def flush(self):
        from sglang.srt.managers.cache_controller import HiCacheController

        HiCacheController.reset(mock.MagicMock())

    def release_memory(self):
        from sglang.srt.managers.scheduler_components import weight_updater

        with mock.patch.object(weight_updater, "control_request_all_gather_object", return_value=[False]):
            weight_updater.SchedulerWeightUpdaterManager.release_memory_occupation(mock.MagicMock(), None)

    def check_weights(self):
        from sglang.srt.managers.scheduler_components import weight_updater

        manager = mock.MagicMock(_select_runners=lambda selector: [])
        assert weight_updater.SchedulerWeightUpdaterManager.check_weights(manager, mock.MagicMock()).success


@pytest.fixture
def server(node):
    @contextlib.contextmanager
    def server(seed, *, options=(), config=(), **settings):
        with get_context().override_server_args(**settings):
            made = Server(node.address, seed, dict(options), dict(config))
            try:
                yield made
            finally:
                made.backend.close()
                made.updater = None

    return server


def hits(server, seed, **options):
    with server(seed, **options) as one:
        return one.hits()


@pytest.mark.parametrize("flush_first", [False, True])
def test_an_update_with_no_new_version_shares_with_equal_weights_alone(server, flush_first):
    with server(1) as updated:
        assert updated.serve()
        if flush_first:
            updated.flush()
        updated.update(2, meanwhile=lambda: None if flush_first else updated.flush())
        assert updated.hits() == 0
        assert updated.serve()
        updated.update(1)
        updated.flush()
        assert updated.hits() == 4
    assert [hits(server, seed, model_path="s3://bucket/copy") for seed in (1, 2, 3)] == [4, 4, 0]


def test_kv_from_before_an_update_is_not_stored_under_the_new_weights(server, warnings):
    with server(1) as one:
        assert one.serve()
        one.update(1)
        assert one.hits() == 4
        one.update(2)
        assert (one.hits(), one.serve()) == (0, False)
        assert "flush_cache" in warnings()[0]
        one.flush()
        one.update(2, meanwhile=one.serve)
        assert not one.serve()
    assert hits(server, 2) == 0


@pytest.mark.parametrize("sign", ["weight_version", "release_memory", "check_weights"])
def test_weights_that_changed_behind_the_updater_are_noticed(server, sign):
    with server(1) as one:
        assert one.serve()
        get_context().override("test", weight_version="2") if sign == "weight_version" else getattr(one, sign)()
        one.model.weight.data.copy_(weights(2))
        one.flush()
        assert one.hits() == 0
        assert one.serve()
    assert hits(server, 2) == 4


def test_model_id_does_not_stand_for_weights_that_can_be_read(server):
    named = {"options": {"model_id": "v1"}}
    with server(1, **named) as one:
        assert one.serve()
    assert [hits(server, seed, **named) for seed in (1, 2)] == [4, 0]


def test_model_id_stands_for_hidden_weights_until_they_are_updated(server):
    with pytest.raises(TensorwayError, match=r"kt_weight_path.*model_id"), server(1, kt_weight_path="experts"):
        pass
    named = {"options": {"model_id": "v1"}, "kt_weight_path": "experts"}
    with server(1, **named) as one:
        assert one.serve()
        one.update(2)
        one.flush()
        assert (one.hits(), one.serve()) == (0, False)
    assert [hits(server, 1, **named), hits(server, 1, **named, model_path="other")] == [4, 0]


def test_a_setting_counts_unless_it_is_known_not_to(server):
    with server(1) as one:
        assert one.serve()
    assert hits(server, 1, download_dir="/elsewhere", weight_version="named", torch_compile_max_bs=3) == 4
    changes = [
        {"kv_cache_dtype": "fp8_e5m2"},
        {"training_free_loop": "2"},
        {"lora_target_modules": ["o_proj"]},
        {"enable_quant_communications": True},
        {"mm_process_config": {"image": {"max_pixels": 1024}}},
        {"config": {"rms_norm_eps": 0.1}},
    ]
    assert [hits(server, 1, **change) for change in changes] == [0] * len(changes)


def test_other_weights_behind_an_adapters_path_miss(server, tmp_path):
    from sglang.srt.lora.lora_registry import LoRARef

    adapters = [LoRARef(LoRARef.deterministic_id("a", str(tmp_path)), "a", str(tmp_path))]
    (tmp_path / "adapter_model.safetensors").write_text("old")
    with server(1, lora_paths=adapters) as one:
        assert one.serve()
    assert hits(server, 1, lora_paths=adapters) == 4
    (tmp_path / "adapter_model.safetensors").write_text("new")
    assert hits(server, 1, lora_paths=adapters) == 0


def test_a_ranks_keys_follow_the_other_ranks_weights(server):
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)

    def start_other_rank(seed):
        with mock.patch.object(dist, "get_rank", return_value=1), server(seed):
            pass

    try:
        with server(1) as one:
            assert not one.serve()
            start_other_rank(2)
            assert one.serve()
            start_other_rank(3)
            assert one.hits() == 0
            start_other_rank(2)
            assert one.hits() == 4
    finally:
        dist.destroy_process_group()


def test_a_frozen_model_is_found_and_an_unreadable_one_is_refused(server):
    with mock.patch(f"{__name__}.host_pool", lambda real=host_pool: (gc.freeze(), real())[1]), server(1) as one:
        assert gc.get_freeze_count()
        gc.unfreeze()
        assert one.serve()
    offloaded = mock.patch(f"{__name__}.weights", return_value=torch.empty(4, device="meta"))
    with offloaded, pytest.raises(TensorwayError, match=r"not in memory.*model_id"), server(1):
        pass
