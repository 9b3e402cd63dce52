// What lets one source compile as OpenCL C 1.2 and as CUDA. Work-groups have one dimension, of GROUP work-items.
// Use float, int and unsigned only, and write float constants with their f: a device may lack fp64.

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local
#define LOCAL_ID ((int)get_local_id(0))
#define GROUP_ID ((int)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define ATOMIC_ADD(pointer, value) atomic_add(pointer, value)
#define LOAD_HALF(pointer, index) vload_half(index, (__global const half *)(pointer))
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP)
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define LOCAL_ID ((int)threadIdx.x)
#define GROUP_ID ((int)blockIdx.x)
#define BARRIER() __syncthreads()
#define ATOMIC_ADD(pointer, value) atomicAdd(pointer, value)
#define LOAD_HALF(pointer, index) widen_half(((const unsigned short *)(pointer))[index])
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
FUNCTION float widen_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

#define GLOBAL_ID (GROUP_ID * GROUP + LOCAL_ID)
