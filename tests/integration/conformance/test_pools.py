from ctypes import byref, c_uint64

import pytest

from aliquot.core.quantities import MIB
from tests.integration.conformance import api


def new_pool(cuda):
    return cuda.get(
        "cuMemPoolCreate", byref(api.PoolProperties(api.PINNED, 0, api.Location(api.ON_DEVICE, 0)))
    )


@pytest.fixture
def pool(card, cuda):
    pool = new_pool(cuda)
    card.later("cuMemPoolDestroy", pool)
    return pool


def reserved_and_used(cuda, pool):
    sizes = c_uint64(), c_uint64()
    for attribute, size in zip((api.RESERVED, api.USED), sizes, strict=True):
        cuda.call("cuMemPoolGetAttribute", pool, attribute, byref(size))
    return tuple(size.value / MIB for size in sizes)


def test_a_pool_grows_in_steps_and_shrinks_at_synchronisation(card, cuda, pool):
    stream, taken = card.stream(), card.meter()
    first = cuda.get("cuMemAllocFromPoolAsync", MIB, pool, stream)
    seen = [reserved_and_used(cuda, pool)]
    second = cuda.get("cuMemAllocFromPoolAsync", 80 * MIB, pool, stream)
    seen.append(reserved_and_used(cuda, pool))
    held = taken()
    for address in (first, second):
        cuda.call("cuMemFreeAsync", address, stream)
    seen.append(reserved_and_used(cuda, pool))
    cuda.synchronize(stream)
    seen.append(reserved_and_used(cuda, pool))
    assert seen == [(32, 1), (96, 81), (96, 0), (0, 0)]
    assert (held, taken()) == pytest.approx((96, 0), abs=2)


def test_a_threshold_keeps_memory_until_it_is_trimmed(card, cuda, pool):
    cuda.call("cuMemPoolSetAttribute", pool, api.RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
    stream = card.stream()
    for _ in range(3):
        cuda.call("cuMemFreeAsync", cuda.get("cuMemAllocFromPoolAsync", 64 * MIB, pool, stream), stream)
    cuda.synchronize(stream)
    assert reserved_and_used(cuda, pool) == (64, 0)
    cuda.call("cuMemPoolTrimTo", pool, 0)
    assert reserved_and_used(cuda, pool) == (0, 0)


def test_buffers_can_be_freed_either_way(card, cuda):
    stream, taken = card.stream(), card.meter()
    pooled, plain = cuda.get("cuMemAllocAsync", 64 * MIB, stream), cuda.allocate(64 * MIB)
    cuda.synchronize(stream)
    assert reserved_and_used(cuda, cuda.get("cuDeviceGetDefaultMemPool", 0)) == (64, 64)
    cuda.free(pooled)
    cuda.call("cuMemFreeAsync", plain, stream)
    cuda.synchronize()
    assert taken() == pytest.approx(0, abs=2)


def test_the_current_pool_serves_plain_requests(card, cuda, pool):
    default = cuda.get("cuDeviceGetDefaultMemPool", 0)
    assert cuda.get("cuDeviceGetMemPool", 0) == default
    cuda.call("cuDeviceSetMemPool", 0, pool)
    card.later("cuDeviceSetMemPool", 0, default)
    card.later("cuMemFree_v2", cuda.get("cuMemAllocAsync", 32 * MIB, 0))
    assert reserved_and_used(cuda, pool) == (32, 32)


# Driver 580 crashed in the clean-up after these two had run in one process, so each has its own.
def destroy_a_pool_in_use(card, cuda):
    taken, pool = card.meter(), new_pool(cuda)
    address = cuda.get("cuMemAllocFromPoolAsync", 64 * MIB, pool, 0)
    cuda.call("cuMemPoolDestroy", pool)
    held = taken()
    cuda.call("cuMemFreeAsync", address, 0)
    cuda.synchronize()
    return held, taken()


def outgrow_a_block_that_is_being_freed(card, cuda):
    stream, pool = card.stream(), new_pool(cuda)
    smaller = cuda.get("cuMemAllocFromPoolAsync", 100 * MIB, pool, stream)
    gate = card.block(stream)
    cuda.call("cuMemFreeAsync", smaller, stream)
    cuda.get("cuMemAllocFromPoolAsync", 200 * MIB, pool, stream)
    seen = reserved_and_used(cuda, pool)
    gate.set()
    cuda.synchronize(stream)
    return seen


def test_a_destroyed_pool_lasts_until_its_last_buffer_is_freed(card):
    assert card.apart(destroy_a_pool_in_use) == pytest.approx([64, 0], abs=2)


def test_a_block_that_is_still_being_freed_does_not_serve_a_larger_request(card):
    assert card.apart(outgrow_a_block_that_is_being_freed) == [320, 200]
