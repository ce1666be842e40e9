import numpy as np

from tinygrad_seq.native import memory

BYTE = np.dtype(np.uint8)


def test_addresses_are_numpy_s_and_aligned():
    for size in (0, 1, 1000, memory.POOLED_FROM, 3 * memory.POOLED_FROM + 1):
        array = memory.aligned((size,), BYTE)
        assert memory.address(array) == array.ctypes.data
        assert memory.address(array) % memory.ALIGNMENT == 0


def test_a_block_is_reused_only_after_its_last_view_dies(monkeypatch):
    monkeypatch.setattr(memory.Lease, "pool", memory._Pool())
    array = memory.empty((4, 1 << 16), BYTE)
    start, view = memory.address(array), array[-1]
    del array
    other = memory.empty((4, 1 << 16), BYTE)
    assert memory.address(other) != start
    del view
    assert memory.address(memory.empty((4, 1 << 16), BYTE)) == start


def test_the_pool_keeps_no_more_than_its_limit(monkeypatch):
    pool = memory._Pool()
    pool.limit = 1 << 22
    monkeypatch.setattr(memory.Lease, "pool", pool)
    leases = [memory.Lease(1 << 20) for _ in range(20)]
    del leases
    kept = sum(block.size for blocks in pool.idle.values() for block, _ in blocks)
    assert pool.limit // 2 < kept <= pool.limit


def test_the_address_of_any_view():
    base = np.arange(24.0).reshape(4, 6)
    frozen = base[1:]
    frozen.flags.writeable = False
    views = base[2:], base.T, base[::-1, 1::2], base[1, 2, ...], base[3:3], frozen
    for view in (*views, np.broadcast_to(base[1], (3, 6))):
        assert memory.address(view) == view.__array_interface__["data"][0]


def test_a_new_size_takes_the_place_of_idle_blocks(monkeypatch):
    monkeypatch.setattr(memory.Lease, "pool", pool := memory._Pool())
    for size in range(10, 20):
        memory.Lease(size << 17)
    assert sum(map(len, pool.idle.values())) == 1


def test_a_loop_over_several_sizes_settles_on_its_blocks(monkeypatch):
    monkeypatch.setattr(memory.Lease, "pool", memory._Pool())
    turns = [[memory.Lease(size << 20).block for size in (1, 2, 3)] for _ in range(4)]
    assert list(map(id, turns[-1])) == list(map(id, turns[-2]))
