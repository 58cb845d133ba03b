import pytest
import torch

from tensorway.ucx import UcxError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")


@pytest.mark.parametrize("lanes", ["tcp,cuda_copy", "shm,cuda_copy,cuda_ipc"])
@pytest.mark.parametrize(("source_on", "region_on"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_gpu_memory_is_a_region_and_a_source(make_pool, monkeypatch, lanes, source_on, region_on):
    monkeypatch.setenv("UCX_TLS", lanes)
    memory = torch.zeros(1 << 20, dtype=torch.bfloat16, device=region_on)
    writer, target = make_pool(), make_pool()
    region = target.register(memory)
    source = torch.zeros(1 << 20, dtype=torch.bfloat16, device=source_on)
    torch.cuda._sleep(200_000_000)  # The write must wait for what is queued behind this.
    source.normal_()
    pieces = source.split([1, 1000, (1 << 20) - 1001])
    writer.write_many("target", target.receive_address("writer"), region.rkey, region.address, pieces).result()
    assert torch.equal(memory.cpu(), source.cpu())


def test_gpu_memory_is_refused_where_ucx_has_no_cuda_lane(make_pool):
    pool, tensor = make_pool(), torch.zeros(8, device="cuda")
    region = pool.register(bytearray(32))
    with pytest.raises(UcxError, match="no CUDA lane"):
        pool.register(tensor)
    with pytest.raises(UcxError, match="no CUDA lane"):
        pool.write("self", pool.receive_address("self"), region.rkey, region.address, tensor)
