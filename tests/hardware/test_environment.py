import pytest

from yeto.hardware.environment import island_environment


def test_ascend_gets_hccl_and_no_nccl():
    found = island_environment("npu", [3, 1], fabric="roce", interface="bond0", cache_root="/c")
    assert (
        found.items()
        >= {"HCCL_SOCKET_IFNAME": "=bond0", "GLOO_SOCKET_IFNAME": "bond0", "ASCEND_RT_VISIBLE_DEVICES": "1,3"}.items()
    )
    assert 120 <= int(found["HCCL_CONNECT_TIMEOUT"]) <= 7200
    assert not [name for name in found if "NCCL" in name or "CUDA" in name or "CACHE" in name]


@pytest.mark.parametrize(("fabric", "disabled"), [("tcp", "1"), ("roce", "0"), ("ib", "0")])
def test_a_ppu_gets_both_prefixes_and_a_declared_fabric_stays_on(fabric, disabled):
    found = island_environment("ppu", [0], fabric=fabric, interface="eth1", cache_root="/c")
    for prefix in ("NCCL", "PCCL"):
        assert (found[f"{prefix}_SOCKET_IFNAME"], found[f"{prefix}_IB_DISABLE"]) == ("=eth1", disabled)
    assert "TRITON_CACHE_DIR" not in found
    assert found["TORCHINDUCTOR_CACHE_DIR"] == "/c/inductor"


def test_cuda_keeps_its_compile_caches():
    found = island_environment("cuda", [0], cache_root="/c")
    assert found["TRITON_CACHE_DIR"] == "/c/triton"
    assert not [name for name in found if "PCCL" in name or "HCCL" in name]


@pytest.mark.parametrize("name", ["HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"])
def test_islands_on_one_node_get_separate_ports(name):
    first, second = (island_environment("npu", [slot], slot=slot)[name].split("-") for slot in (0, 1))
    assert int(first[1]) < int(second[0])
