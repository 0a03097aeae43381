"""Stream-ordered pools of tenants that can swap, and the fences that order their frees."""

from tests.integration.limiter.test_swap import CONTEXT, Cards


def test_a_pool_reuses_memory_in_stream_order_and_reports_it(machine):
    a = Cards(machine, 400).tenant("a", CONTEXT, CONTEXT + 128).started()
    a("one, other = cuda.create_stream(), cuda.create_stream(); flag, address = new_flag()")
    a("pool = cuda.get('cuDeviceGetMemPool', 0); first = take(40, 'pooled', stream=one)")
    a("cuda.launch(cuda.function(module, 'wait_for'), address, stream=one); buffers.pop().free()")
    assert a("[take(40, 'pooled', stream=stream) == first for stream in (other, one)]") == [False, True]
    figures = "[pool_mib(pool, which) for which in (api.USED, api.RESERVED)]"
    assert a(f"flag.value = 1; {figures}") == [80, 80]
    assert a(f"buffers.pop().free(); cuda.synchronize(); {figures}") == [40, 40]
    assert a("take(88) and intact()")


def test_frees_go_on_and_keep_their_order_while_another_thread_stands_at_a_full_stream(machine):
    a = Cards(machine, 400).tenant("a", CONTEXT, CONTEXT + 128).started()
    a(
        "held, brief, other = (cuda.create_stream() for _ in range(3)); flag, address = new_flag()\n"
        "late, early = from_pool(400, held), from_pool(400, brief)  # more than the events in reserve\n"
        "cuda.call('cuStreamWaitValue32_v2', brief, address, 1, 0)\n"
        "cuda.call('cuStreamWaitValue32_v2', held, address, 2, 0); full = FullStream()\n"
        "for buffer in late: cuda.call('cuMemFreeAsync', buffer, held)\n"
        "for buffer in early: cuda.call('cuMemFreeAsync', buffer, brief)\n"
        "flag.value = 1; cuda.synchronize(brief)"
    )
    assert a("found = from_pool(800, other); [full.stands(), early <= found, len(late & found)]") == [
        True,
        True,
        0,
    ]
    assert a("flag.value = 2; cuda.synchronize(held); from_pool(400, other) == late")


def test_a_free_does_not_wait_for_later_ones_because_another_thread_is_in_a_copy(machine):
    a = Cards(machine, 400).tenant("a", CONTEXT, CONTEXT + 128).started()
    a(
        "held, other = cuda.create_stream(), cuda.create_stream(); between = cuda.get('cuEventCreate', 0)\n"
        "early, late = from_pool(400, held), from_pool(2, held); flag, address = new_flag()\n"
        "block_in_copy(); cuda.call('cuStreamWaitValue32_v2', held, address, 1, 0)\n"
        "for buffer in early: cuda.call('cuMemFreeAsync', buffer, held)\n"
        "cuda.call('cuEventRecord', between, held)\n"
        "cuda.call('cuStreamWaitValue32_v2', held, address, 2, 0)\n"
        "for buffer in late: cuda.call('cuMemFreeAsync', buffer, held)\n"
        "flag.value = 1; cuda.call('cuEventSynchronize', between)"
    )
    assert a("len(from_pool(400, other) & early)") == 400


def test_frees_in_a_green_context_do_not_outlast_it_and_its_buffers_do(machine):
    """The simulated driver gives each new green context the handle of the last."""
    a = Cards(machine, 600).tenant("a", 3 * CONTEXT, 3 * CONTEXT + 128).started()
    a("primary, pool = cuda.get('cuCtxGetCurrent'), cuda.get('cuDeviceGetMemPool', 0)")
    a("cuda.call('cuMemPoolSetAttribute', pool, api.RELEASE_THRESHOLD, byref(c_uint64(MIB)))")
    for _ in range(3):
        a(
            "green = cuda.get('cuGreenCtxCreate', 0, 0, 1)\n"
            "cuda.call('cuCtxSetCurrent', cuda.get('cuCtxFromGreenCtx', green))\n"
            "stream = cuda.create_stream(); take(4); freed = from_pool(2, stream)\n"
            "for buffer in freed: cuda.call('cuMemFreeAsync', buffer, stream)\n"
            "cuda.call('cuMemFreeAsync', *from_pool(1, stream), stream)\n"
            "cuda.call('cuStreamDestroy_v2', stream); cuda.call('cuCtxSetCurrent', primary)\n"
            "cuda.call('cuGreenCtxDestroy', green)"
        )
        assert a("from_pool(2, 0) == freed")
    assert a("intact()")
