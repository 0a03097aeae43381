"""Our own kernels, as PTX that any driver compiles for any GPU from sm_70 up.

| Entry | Does |
|---|---|
| `spin(u64 nanoseconds)` | keeps the GPU busy for that long |
| `add(f32 *a, f32 *b, f32 *out, u32 n)` | `out[i] = a[i] + b[i]`, one thread for each `i` |
| `wait_for(u32 *flag)` | runs until the flag is not zero |
| `set_flag(u32 *flag)` | sets the flag to 1 |

The simulated driver knows these four by name.
"""

PTX = """
.version 6.0
.target sm_70
.address_size 64

// The timer also runs while another process has the GPU. A step of over 100 us is taken for such a
// pause and not counted, so that the kernel needs the same GPU time with and without neighbours.
.visible .entry spin(.param .u64 nanoseconds)
{
    .reg .pred %running, %more;
    .reg .u64 %wanted, %spent, %before, %now, %step;
    ld.param.u64 %wanted, [nanoseconds];
    mov.u64 %spent, 0;
    mov.u64 %before, %globaltimer;
AGAIN:
    mov.u64 %now, %globaltimer;
    sub.u64 %step, %now, %before;
    mov.u64 %before, %now;
    setp.le.u64 %running, %step, 100000;
    @%running add.u64 %spent, %spent, %step;
    setp.lt.u64 %more, %spent, %wanted;
    @%more bra AGAIN;
    ret;
}

.visible .entry add(.param .u64 a, .param .u64 b, .param .u64 out, .param .u32 n)
{
    .reg .pred %beyond;
    .reg .u32 %count, %block, %width, %thread, %index;
    .reg .u64 %offset, %address;
    .reg .f32 %left, %right;
    ld.param.u32 %count, [n];
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    setp.ge.u32 %beyond, %index, %count;
    @%beyond ret;
    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %address, [a];
    add.u64 %address, %address, %offset;
    ld.f32 %left, [%address];
    ld.param.u64 %address, [b];
    add.u64 %address, %address, %offset;
    ld.f32 %right, [%address];
    add.f32 %left, %left, %right;
    ld.param.u64 %address, [out];
    add.u64 %address, %address, %offset;
    st.f32 [%address], %left;
    ret;
}

.visible .entry wait_for(.param .u64 flag)
{
    .reg .pred %unset;
    .reg .u32 %value;
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
AGAIN:
    ld.volatile.u32 %value, [%address];
    setp.eq.u32 %unset, %value, 0;
    @%unset bra AGAIN;
    ret;
}

.visible .entry set_flag(.param .u64 flag)
{
    .reg .u32 %value;
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
    mov.u32 %value, 1;
    st.volatile.u32 [%address], %value;
    membar.sys;
    ret;
}
"""
