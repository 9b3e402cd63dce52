// Uniform values in (0, 1), as a hash of each position. noise.py has the same hash for the CPU.
KERNEL uniform_noise(int count, unsigned first_key, unsigned second_key, GLOBAL float *out) {
    if (GLOBAL_ID >= count) return;
    unsigned bits = ((unsigned)GLOBAL_ID + first_key) * 0x9E3779B1u;
    bits = (bits ^ bits >> 16 ^ second_key) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    out[GLOBAL_ID] = (float)(bits >> 8 | 1u) * (1.0f / 16777216.0f);
}
